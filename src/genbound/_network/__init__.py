"""A model as a graph of operations, each with a known Lipschitz constant.

`read` turns a module, an ONNX file or an estimator into a `network.Network` of `ops`, and checks it
against the model itself. Each kind of model has a reader, and all readers use `builder`. An
operation without a rule raises `NoRuleError`, and `found_layers` can then still list a module's
single layers.

The rest computes with a graph. `dense_norm` and `conv_norm` prove each layer's operator norm, the
latter with `torus`. `lipschitz` combines the norms and certifies radii, `layers` gives the theorems
what they need of each layer, and `margins` runs the graph on data. `onnx_writer` goes the other
way, from a module to a file.
"""
