"""Old names, until their callers have moved."""

from typing import Any

import numpy as np

from genbound._certify import certify, recompute
from genbound._certify.fit import Fit
from genbound._certify.opening import Request


class Surrogate(certify.Surrogate):
    def predict(self, sample: Any, seed: int | None = None) -> Any:
        return np.array([*self.job.recipe.classes, ""])[self.guesses(sample, seed)]


def open_surrogate(*arguments: Any, **keywords: Any) -> Surrogate:
    return Surrogate(**vars(recompute.open_surrogate(*arguments, **keywords)))


def learn_surrogate(sample: Any, learner: Any = None, **given: Any) -> Surrogate:
    fit, model = (learner, None) if isinstance(learner, Fit) else (None, learner)
    options: Any = {key: given.get(key) for key in ("classes", "features", "arch")}
    options |= {"label": sample.label} | ({} if model is None else {"arch": "estimator"})
    plain = {key: given[key] for key in ("seed", "device")} | {"train": given["given"]}
    groups = given["groups"]
    request = Request(model=model, fit=fit, group=groups, keep_rows=True, options=options, **plain)
    return Surrogate(**vars(certify.learn_surrogate(request, sample, groups)))
