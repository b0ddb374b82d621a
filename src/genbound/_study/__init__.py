"""Complexity measures, and studies of many networks."""
