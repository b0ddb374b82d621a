"""Readers of models, and the ONNX writer."""
