"""Operator norms of dense and convolutional layers: tensors in, a proven interval out."""
