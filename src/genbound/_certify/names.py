"""The names of a certificate's files and of its rows' roles, and how verification ends early."""

from genbound._base.errors import InputError

CERTIFICATE = "certificate.json"
MODEL = "model.onnx"
SAMPLER = "sampler.onnx"
GRAPH = "graph.onnx"
START = "start.safetensors"
POSTERIOR = "posterior.safetensors"
DRAW = "draw.json"
CODE = "model.code"
PICKS = "picks.json"
ENCODING = "encoding.json"
PICKLE = "model.pkl"
PREDICTORS = (MODEL, SAMPLER, PICKLE)
ARTEFACTS = (*PREDICTORS, GRAPH, START, POSTERIOR, DRAW, CODE, PICKS, ENCODING)
RESUME = ".resume"

KERNEL = "kernel"
"""The `arch` of pick-to-learn's kernel learner."""
TREES = "trees"
"""The `arch` of holdout's gradient-boosted trees."""
ESTIMATOR = "estimator"
"""The `arch` recorded for a user's scikit-learn estimator that is fitted as it is."""
NO_NETWORKS = (KERNEL, TREES, ESTIMATOR)
MODULE = "module"
"""The `arch` recorded for a user's own `nn.Module`. One read from a file is recorded as `GRAPH`."""

SCALE, LEARN, CERTIFY = "standardise", "learn", "certify"


class ForgedError(InputError):
    """The files contradict the data or each other."""


class IncompleteError(InputError):
    """The certificate may be true, but this run cannot show it. The message says what would."""
