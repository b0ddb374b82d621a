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
UNFITTED = "estimator.pkl"
WEIGHTS = "weights.safetensors"
PREDICTORS = (MODEL, SAMPLER, PICKLE)
ARTEFACTS = (*PREDICTORS, GRAPH, START, POSTERIOR, DRAW, CODE, PICKS, ENCODING, UNFITTED, WEIGHTS)
RESUME = ".resume"

KERNEL = "kernel"
"""The `arch` of pick-to-learn's kernel learner."""
TREES = "trees"
"""The `arch` of holdout's gradient-boosted trees."""
ESTIMATOR = "estimator"
"""The `arch` recorded for a user's scikit-learn estimator that is fitted as it is."""
FIT = "fit"
"""The `arch` recorded for whatever model the user's training function returns."""
GAUSSIAN = "gaussian"
"""The `arch` recorded for a user's module whose weights are drawn from the user's posterior."""
USERS_MODELS = (ESTIMATOR, FIT, GAUSSIAN)
"""These get the rows as they are, and are called as `holdout` would call them."""
NO_NETWORKS = (KERNEL, TREES, *USERS_MODELS)
MODULE = "module"
"""The `arch` recorded for a user's own `nn.Module`. One read from a file is recorded as `GRAPH`."""

IGNORED_ARGUMENTS = "fit-ignores-arguments"
"""The code that, if it is assumed, skips the trial of a training function."""

SCALE, LEARN, CERTIFY = "standardise", "learn", "certify"


class ForgedError(InputError):
    """The files contradict the data or each other."""


class IncompleteError(InputError):
    """The certificate may be true, but this run cannot show it. The message says what would."""
