"""From a user's model to its graph.

`read` picks the reader, and checks the graph against the model's own outputs. To support a new
operation, add a line to a table at the end of `torch_reader` or `onnx_reader`.
"""
