"""`holdout`: train on some rows, and test the written model once on the rest."""

import numpy as np
from torch import Tensor, nn

from genbound._base.notes import Note
from genbound._certify import names
from genbound._certify.counting import mark_errors
from genbound._certify.encoding import has_rare_text
from genbound._certify.fit import train_after_trial
from genbound._certify.fitted import fitted, is_estimator, may_hold_rows
from genbound._certify.job import (
    LEARNED_APART,
    Assessment,
    CertifyJob,
    DataSummary,
    Method,
    default_network,
)
from genbound._certify.methods.trees import learn_trees
from genbound._certify.modules import packed
from genbound._certify.names import ForgedError
from genbound._certify.predicting import pickled, typed_labels
from genbound._data.rows import take
from genbound._models.kinds.module import unwrap
from genbound.theory import binomial_upper
from genbound.theory._guarantee import Ledger
from genbound.theory._means import mean_bound

_MOST_TREE_WORK = 1000
"""Columns times trees in a round. Wider rows are pixels or embeddings, which suit a network."""


def _default_model(data: DataSummary) -> tuple[str, str]:
    trees = data.classes if data.classes > 2 else 1
    table = len(data.shape) == 1 and data.shape[0] * trees <= _MOST_TREE_WORK
    if table and not data.wants_network:
        return names.TREES, "none"
    return default_network(data)


def _learning_share(n: int, arch: str) -> float:
    """A small sample needs more of its rows to test, and so do the high error rates of tables."""
    return 0.5 if n < 1000 else 0.7 if n < 10_000 or arch in (names.TREES, names.ESTIMATOR) else 0.8


def _fit(job: CertifyJob) -> None:
    recipe, made = job.recipe, {}
    if recipe.arch == names.FIT:
        train_after_trial(job)
        made = model_files(job)
    elif recipe.arch == names.ESTIMATOR:
        _fit_estimator(job)
        made = model_files(job)
    elif recipe.arch == names.TREES:
        rows = job.stored.take(job.positions(job.split[0]))
        made = {names.MODEL: learn_trees(rows.x.numpy(), rows.y.numpy(), recipe, job.settings)}
    else:
        made = {names.MODEL: job.export(job.start())}
    job.files = made | {name: x for name, x in job.files.items() if name == names.ENCODING}


def _fit_estimator(job: CertifyJob) -> None:
    rows = job.stored.take(job.positions(job.split[0]))
    labels = typed_labels(job.recipe.classes)[rows.y.numpy()]
    job.model = fitted(job.estimator, rows.x, labels, job.recipe.seed)


def model_files(job: CertifyJob) -> dict[str, bytes]:
    """As much of the user's trained model as can be stored without giving rows away."""
    model, learning = job.model, job.positions(job.split[0]).numpy()
    if isinstance(model, nn.Module):
        state = {k: x for k, x in unwrap(model).state_dict().items() if isinstance(x, Tensor)}
        # A buffer with several axes may be a memory of rows, as in a nearest-neighbour rule.
        tables = any(x.ndim > 1 and x.is_floating_point() for x in model.buffers())
        return {} if tables and not job.recipe.keep_rows else {names.WEIGHTS: packed(state)}
    if not is_estimator(model):
        return {}
    if job.recipe.keep_rows:
        return {names.PICKLE: pickled(model)}
    groups = None if job.groups is None else job.groups[learning]
    # pick-to-learn also trains on certifying rows, which may be among the rare ones.
    rows = take(job.stored.x, learning) if job.method == "holdout" else job.stored.x
    if not has_rare_text(rows, groups) and not may_hold_rows(model):
        return {names.PICKLE: pickled(model)}
    return {} if job.estimator is None else {names.UNFITTED: pickled(job.estimator)}


def _replay(job: CertifyJob) -> tuple[Note, ...]:
    """Train the user's model again, unless it is at hand."""
    if job.recipe.arch not in names.USERS_MODELS or job.model is not None:
        return (LEARNED_APART,)
    if job.recipe.arch == names.FIT:
        train_after_trial(job)
    else:
        _fit_estimator(job)
    return ()


def _assess(job: CertifyJob, ledger: Ledger) -> Assessment:
    if not job.recipe.prior_fraction:
        raise ForgedError(
            "The certificate holds no rows out: it names none that trained the model."
        )
    positions = job.positions(job.split[-1])
    shortfalls = job.once("shortfalls", lambda: job.stored_shortfalls(job.stored.take(positions)))
    wrong = mark_errors(shortfalls, job.stated)
    n, errors = len(wrong), int(wrong.sum())
    if job.groups is None:
        value, mean = binomial_upper(errors, n, ledger.spend("the binomial bound")), errors / n
    else:
        members = np.unique(job.groups[positions.numpy()], return_inverse=True)[1]
        rates = np.bincount(members, wrong) / np.bincount(members)
        value = mean_bound(rates, ledger.spend("the bound on the mean over groups"), "upper")
        n, mean = len(rates), float(rates.mean())
    return Assessment(
        value=value, n=n, empirical_error=mean, terms={"errors": errors}, network=None
    )


HOLDOUT = Method(
    fit=_fit,
    assess=_assess,
    replay=_replay,
    subject="{predictor}, which was tested once on rows that it never trained on",
    checked=("the errors of {predictor} on the held-out rows",),
    options=("group", "radius"),
    learners=(names.TREES, names.ESTIMATOR, names.FIT),
    default_model=_default_model,
    learning_share=_learning_share,
)
