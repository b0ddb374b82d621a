"""A model as a graph of operations, each with a known Lipschitz constant.

`readers` turn a module, an ONNX file or an estimator into a `network.Network`, through `builder`,
and check it against the model itself. Its operations are in `ops` (without weights) and `affine`
(with weights). An operation without a rule raises `NoRuleError`, and `found_layers` can then still
list a module's single layers.

The rest computes with a graph. `norms` proves each layer's operator norm, `layers` collects the
norms for the theorems, and `lipschitz` combines them. `margins` runs the graph on data,
`robustness` turns margins and constants into certified radii, and `noise` perturbs the weights.
`onnx_writer` goes the other way, from a module to a file.
"""
