"""The graph of a model, the same whatever framework it came from."""
