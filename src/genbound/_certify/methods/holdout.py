"""`holdout`: train on some rows, and test the written model once on the rest."""

from typing import Any

from genbound._base.errors import InputError, blame
from genbound._certify import names
from genbound._certify.fitted import fitted_part
from genbound._certify.job import CertifyJob, Evidence, Method, Situation, default_network
from genbound._certify.methods.trees import learn_trees
from genbound._certify.names import ForgedError
from genbound._certify.predicting import pickled, typed_labels
from genbound._data.rows import Rows
from genbound.theory import binomial_upper
from genbound.theory._guarantee import Ledger


def is_estimator(model: Any) -> bool:
    """Whether `model` has scikit-learn's interface."""
    return hasattr(model, "get_params") and hasattr(model, "fit")


def unfitted(estimator: Any) -> Any:
    """A copy with the same settings that has learned nothing, or a refusal if none can be made."""
    from sklearn.base import clone, is_regressor

    name = type(estimator).__name__
    with blame(f"Cannot copy the {name}"):
        copy, regressor = clone(estimator), is_regressor(estimator)
    if regressor or not hasattr(copy, "predict"):
        raise InputError(f"The {name} is not a classifier, so it has no error rate to bound.")
    if part := fitted_part(copy, name):
        raise InputError(
            f"A copy of the {name} would keep a part that is already fitted: {part}. If that part "
            "has seen the rows, no bound holds. Let it be fitted with the rest, or bound the model "
            "as it is with holdout."
        )
    return copy


def takes_raw_tables(estimator: Any) -> bool:
    """Whether it has a step of its own, other than a scaler, or reads categories by itself."""
    settings = estimator.get_params(deep=True)
    steps = [type(x).__name__ for x in settings.values() if hasattr(x, "fit_transform")]
    named = [x for key, x in settings.items() if key.endswith("categorical_features")]
    return any(not step.endswith("Scaler") for step in steps) or any(
        x is not None and not isinstance(x, str) for x in named
    )


def fitted(estimator: Any, x: Rows, labels: Any, seed: int) -> Any:
    """A copy that has learned from these rows. Where it leaves chance open, `seed` decides."""
    from sklearn.base import clone

    copy, name = clone(estimator), type(estimator).__name__
    settings = copy.get_params(deep=True).items()
    seeds = {key: seed % 2**31 for key, x in settings if key.endswith("random_state") and x is None}
    with blame(f"Cannot fit the {name} on the {len(labels):,} rows that learn"):
        copy.set_params(**seeds)
        copy.fit(x, labels)
    return copy


_MOST_TREE_WORK = 1000
"""Columns times trees in a round. Wider rows are pixels or embeddings, which suit a network."""


def _default_model(situation: Situation) -> tuple[str, str]:
    trees = situation.classes if situation.classes > 2 else 1
    table = len(situation.shape) == 1 and situation.shape[0] * trees <= _MOST_TREE_WORK
    if table and not situation.wants_network:
        return names.TREES, "none"
    return default_network(situation)


def _learning_share(n: int, arch: str) -> float:
    """A small sample needs more of its rows to test, and so do the high error rates of tables."""
    return 0.5 if n < 1000 else 0.7 if n < 10_000 or arch in names.NO_NETWORKS else 0.8


def _fit(job: CertifyJob) -> None:
    recipe, learning = job.recipe, job.positions(job.split[0])
    if recipe.arch == names.ESTIMATOR:
        rows = job.stored.take(learning)
        labels = typed_labels(recipe.classes)[rows.y.numpy()]
        made = {names.PICKLE: pickled(fitted(job.estimator, rows.x, labels, recipe.seed))}
    elif recipe.arch == names.TREES:
        rows = job.stored.take(learning)
        made = {names.MODEL: learn_trees(rows.x.numpy(), rows.y.numpy(), recipe, job.settings)}
    else:
        made = {names.MODEL: job.export(job.start())}
    job.files = made | {name: x for name, x in job.files.items() if name == names.ENCODING}


def _assess(job: CertifyJob, ledger: Ledger) -> Evidence:
    if not job.recipe.prior_fraction:
        raise ForgedError(
            "The certificate holds no rows out: it names none that trained the model."
        )
    positions, n = job.positions(job.split[-1]), len(job.y)
    errors = job.count_once("errors", lambda: job.stored_shortfalls(job.stored.take(positions)))
    return Evidence(
        value=binomial_upper(errors, n, ledger.spend("the binomial bound")),
        n=n,
        empirical_error=errors / n,
        terms={"errors": errors},
        network=None,
    )


HOLDOUT = Method(
    fit=_fit,
    assess=_assess,
    subject="the model in {file}, which was tested once on rows that it never trained on",
    checked=("the errors of {file} on the held-out rows",),
    learners=(names.TREES, names.ESTIMATOR),
    default_model=_default_model,
    learning_share=_learning_share,
)
