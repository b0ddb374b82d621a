"""The names of the files in a certificate's folder, and of the roles that rows play."""

CERTIFICATE = "certificate.json"
MODEL = "model.onnx"
SAMPLER = "sampler.onnx"
GRAPH = "graph.onnx"
START = "start.safetensors"
POSTERIOR = "posterior.safetensors"
DRAW = "draw.json"
CODE = "model.code"
PICKS = "picks.json"
ARTEFACTS = (MODEL, SAMPLER, GRAPH, START, POSTERIOR, DRAW, CODE, PICKS)
RESUME = ".resume"

KERNEL = "kernel"
"""The `arch` of pick-to-learn's kernel learner."""
MODULE = "module"
"""The `arch` recorded for a user's own `nn.Module`. One read from a file is recorded as `GRAPH`."""

SCALE, LEARN, CERTIFY = "standardise", "learn", "certify"
