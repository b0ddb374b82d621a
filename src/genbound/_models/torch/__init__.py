"""Weights, architectures, fixed features and backbones."""
