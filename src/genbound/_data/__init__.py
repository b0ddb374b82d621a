"""Labelled data: its file formats, its fitting to a model, and its checks."""
