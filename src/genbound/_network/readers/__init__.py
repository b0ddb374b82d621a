"""From a user's model to its graph.

`read` picks the reader, and checks the graph against the model's own outputs. To support a new
operation, add a line to the table at the end of `torch_rules` or `onnx_rules`.
"""
