"""A model as a graph of operations, each with a known Lipschitz constant.

`readers` turn a module, an ONNX file or an estimator into a `network.Network`, through `builder`,
and check it against the model itself. Its operations are in `ops` (without weights) and `affine`
(with weights). An operation without a rule raises `NoRuleError`, and `found_layers` can then still
list a module's single layers.

The rest computes with a graph. `norms` proves each layer's operator norm, `lipschitz` combines the
norms, and `layers` gives the theorems what they need of each layer. `margins` runs the graph on
data, and `robustness` turns margins and constants into certified radii. `onnx_writer` goes the
other way, from a module to a file.
"""
