"""The `disagreement` bound, and its surrogate: a predictor certified on the training data.

The surrogate must owe nothing to the model, which has seen the rows that certify it. So it learns
from the sample's own labels, and takes from an estimator only what the data cannot have chosen.
"""

import inspect
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from genbound._analyze.evaluated import EvaluatedModel
from genbound._analyze.result import SurrogateRecord
from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt, settle, vouched
from genbound._base.text import listing, printable
from genbound._certify.certificate import Certificate, load_certificate
from genbound._certify.certify import learn_surrogate
from genbound._certify.fit import Fit
from genbound._certify.opening import Request
from genbound._certify.proving import Surrogate, open_surrogate
from genbound._certify.recipe import Arch, File
from genbound._data.labels import Array, positions
from genbound._models.answers import UNKNOWN, Answers, sign_of_having_seen
from genbound._models.estimator import Estimator
from genbound._models.evaluation import evaluate
from genbound._models.model import possible_shapes
from genbound._models.opening import open_model
from genbound._models.predictor import open_predictor
from genbound.theory._binomial import binomial_upper
from genbound.theory._guarantee import Ledger
from genbound.theory._holdout import disagreement_bound
from genbound.theory._means import rate_bound
from genbound.theory._profile import Bound

_NEVER_SAW = Note(
    "unseen-by-surrogate",
    "The surrogate never saw the training data, and owes nothing to a model that did.",
)
_APART = Note(
    "independent-surrogate",
    "The surrogate's settings were not tuned on the training data or by agreement with the model, "
    "and its weights owe nothing to the model.",
)
_UNLIKELY = 1e-6
# The training rows decide whether an estimator is copied: a search on them may have ended at the
# default settings, and a copy may fail on one of them. So both surrogates have a share of δ.
_FOR_THE_COPY, _FOR_ITS_STAND_IN = Fraction(89, 100), Fraction(1, 10)
_COPY, _WITH_DEFAULTS = "an unfitted copy of ", " with default settings"
_UNTUNED = "untuned-settings"
_KINDS = {Arch.TREES: "boosted trees", Arch.ESTIMATOR: "an estimator", Arch.KERNEL: "a kernel"}
# A user often gives these for no reason of accuracy. The copy goes back to their defaults.
_RESET = {"random_state", "max_iter"}
# These say how to compute or what to feed to which step, and are copied.
_KEPT = {
    *("n_jobs", "verbose", "verbosity", "memory", "cache_size", "copy", "handle_unknown"),
    *("sparse_output", "sparse_threshold", "verbose_feature_names_out", "remainder"),
    *("steps", "transformers", "transformer_list", "estimators"),
}


class Disagreement:
    """The count of unlabelled rows on which the model and a surrogate differ.

    `stored` is the name of the default surrogate that a record was made with.
    """

    def __init__(self, evaluated: EvaluatedModel, given: Any, seed: int, stored: str = "") -> None:
        self.evaluated, self.data, self.seed = evaluated, evaluated.data, seed
        self.rows, self.classes = self.data.independent["unlabelled"], evaluated.predictor.classes
        said = evaluate(evaluated.predictor, self.rows)  # The model is quicker, so it runs first.
        self.warnings = list(said.warnings)
        self.assumptions: list[Note] = []
        self.share = Fraction(1)
        if isinstance(given, str | os.PathLike):
            given = _certificate_or_path(Path(given).expanduser())
        if given is None:
            self._use_default(stored)
        elif isinstance(given, Fit):
            self._use(self._learn({}, fit=given), "your training function", _APART)
        elif isinstance(given, Certificate):
            self._use(self._verified(given), _architecture(given), _APART)
        else:
            self._use_older_model(given)
        self.differences = int(((said.guesses != self.guesses) | (said.guesses < 0)).sum())
        self._check_alike(said)
        settle()

    def surrogate_bound(self, delta: float) -> float:
        """The bound on the surrogate's own error."""
        return self.certified(Ledger(delta).spend("this surrogate", self.share))

    def bound(self, delta: float) -> Bound:
        """The bound at any δ."""
        counts, classes = (self.differences, self.rows.n), len(self.classes)
        # Other certificates hardly depend on δ, so sharing it would only cost the count.
        joint = self.record.method == "holdout"
        found = disagreement_bound(
            self.surrogate_bound, *counts, delta, classes=classes, joint=joint
        )
        own = [x for x in self.assumptions if x.code not in ("iid", "iid-groups")]
        return replace(found, assumptions=(*found.assumptions, *own))

    def _check_alike(self, said: Answers) -> None:
        """Refuse where the answers refute so low an error: two models also agree on garbled rows.

        How often a model names a class is within its error of how often that class is right.
        """
        trained = self.evaluated.trained_on
        assert trained is not None
        named = np.bincount(said.guesses[said.guesses >= 0], minlength=len(self.classes))
        label = int(np.argmax(named / said.n - trained.sizes / trained.n))
        at_least = rate_bound(int(named[label]), said.n, _UNLIKELY, "lower")
        at_most = binomial_upper(int(trained.sizes[label]), trained.n, _UNLIKELY)
        if at_least - at_most > self.record.error + self.differences / said.n:
            doubt(
                "unlike-rows",
                f"The model answers {self.classes[label]!r} on {named[label] / said.n:.0%} of "
                f"{self.rows.name}, but that is the label of "
                f"{trained.sizes[label] / trained.n:.0%} of the training data.",
                "The unlabelled rows must be drawn and prepared as the training rows were.",
            )

    def _use(self, surrogate: Surrogate, name: str, *assumptions: Note) -> None:
        made = surrogate.certificate
        self.record = SurrogateRecord(printable(name), made.method, made.n, made.empirical_error)
        self.certified = surrogate.bound
        self.guesses = self._positions(made.recipe.classes, surrogate.guesses(self.rows, self.seed))
        self.assumptions += [*surrogate.assumptions, *assumptions]
        said = {note.code for note in self.evaluated.warnings} | {"predictor-not-stored"}
        unsaid = (note for note in made.warnings if note.code not in said)
        self.warnings += [Note(x.code, f"For the surrogate: {x.message}") for x in unsaid]

    def _positions(self, labels: Sequence[str], codes: Array) -> Array:
        """Answers that are positions among `labels`, as positions among the model's classes."""
        index = positions(self.classes)
        places = np.array([index.get(label, UNKNOWN) for label in labels])
        return np.where(codes < 0, UNKNOWN, places[codes])

    def _learn(self, recipe: Any, **learner: Any) -> Surrogate:
        train, groups = self.data.samples["train"], self.data.groups.get("train")
        request = Request(
            train=self.data.given["train"],
            group=groups,
            keep_rows=True,  # Nothing is written, so rare values need not be left out.
            seed=self.seed,
            device=str(self.evaluated.device),
            options=recipe | {"classes": self.classes, "label": train.label},
            **learner,
        )
        return learn_surrogate(request, train, groups)

    def _use_default(self, stored: str) -> None:
        """A copy of an estimator that was not tuned by hand, or else genbound's own model."""
        model, options = self.evaluated.model, self.evaluated.options
        features = None if options.get("arch") else options.get("features")
        if isinstance(model, Estimator) and hasattr(model.source, "get_params") and not features:
            self.share = _FOR_ITS_STAND_IN
            if not stored or stored.startswith(_COPY):
                if not (obstacle := self._use_copy(model, stored)):
                    return
                message = f"The surrogate is not a copy of {model.name}: {obstacle}."
                self.warnings.append(Note("other-surrogate", message))
        recipe = _recipe_in(stored) | ({"features": features} if features else {})
        try:
            learned = self._learn(recipe)
        except InputError as error:
            raise InputError(
                f"No surrogate could be trained. {error} With {argument('surrogate')} you can give "
                "a certificate, or a model that never saw the training data."
            ) from error
        self._use(learned, _architecture(learned.certificate))

    def _use_copy(self, model: Estimator, stored: str) -> str:
        """Use a certified copy of an estimator, or return why there is none."""
        from sklearn.base import clone
        from sklearn.exceptions import ConvergenceWarning

        changed = dict(_changed_settings(model.source))
        by_hand = [key for key in changed if key.rpartition("__")[2] not in _RESET]
        evidence = f"its settings {listing(by_hand, 3)} may have been tuned on the training data"
        as_it_is = vouched(_UNTUNED) or not changed
        if stored:
            as_it_is = not stored.endswith(_WITH_DEFAULTS)
        elif by_hand and not as_it_is:
            return f"{evidence}. If they were not, pass {argument('assume', _UNTUNED)}"
        if by_hand and vouched(_UNTUNED):
            doubt(_UNTUNED, f"The surrogate is a copy of {model.name}, although {evidence}.")
        try:
            copy = model.source if as_it_is else clone(model.source).set_params(**changed)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                learned = self._learn({"arch": Arch.ESTIMATOR}, model=copy)
        except ValueError:  # Its message may quote a cell, and a report is made to be sent.
            return "it has a fitted part, or a copy fails on some of the training rows"
        self.share = _FOR_THE_COPY
        if as_it_is:
            self._use(learned, _COPY + model.name, _APART)
        else:
            self._use(learned, _COPY + model.name + _WITH_DEFAULTS)
        return ""

    def _verified(self, certificate: Certificate) -> Surrogate:
        train, theirs = self.data.samples["train"], certificate.recipe.classes
        if not set(train.known_labels) <= set(theirs) <= set(positions(self.classes)):
            raise InputError(
                f"The certificate of {argument('surrogate')} is for the classes {listing(theirs)}, "
                f"and the model's are {listing(self.classes)}. Certify a surrogate on the model's "
                "training data."
            )
        groups, device = self.data.groups.get("train"), str(self.evaluated.device)
        trust = bool(self.evaluated.options.get("trust"))
        return open_surrogate(certificate, train, groups=groups, trust=trust, device=device)

    def _use_older_model(self, given: Any) -> None:
        """A model that never saw the training rows, for which they are all held-out rows."""
        samples, trained = self.data.independent, self.evaluated.trained_on
        assert trained is not None
        # These options describe the analysed model's own outputs and input.
        own = "threshold", "input_shape", "output", "positive", "weights"
        options: Any = {key: x for key, x in self.evaluated.options.items() if key not in own}
        model = open_model(given, options, possible_shapes(samples["train"]))
        if model.source is self.evaluated.model.source:
            raise InputError(
                f"{argument('surrogate')} is the model itself, which has seen the training data. "
                f"Give a certificate or a model that has not, or leave {argument('surrogate')} out."
            )
        if model.preprocesses:
            options |= dict.fromkeys(("scale", "mean", "std"))
        predictor = open_predictor(model, [samples["train"], self.rows], options)
        tested, said = evaluate(predictor, samples["train"]), evaluate(predictor, self.rows)
        fresh = evaluate(predictor, samples["holdout"]).counts if "holdout" in samples else None
        errors, n, sign = tested.counts.errors, tested.n, sign_of_having_seen(tested.counts, fresh)
        alike = np.array_equal(self._positions(tested.classes, tested.guesses), trained.guesses)
        if sign or (errors and alike):
            sign = sign or "makes the very same errors as the model on the training rows"
            doubt(
                "suspicious-surrogate",
                f"The surrogate {sign}, so it seems to have seen them.",
                f"Leave {argument('surrogate')} out, and genbound trains one that has not.",
            )
        self.record = SurrogateRecord(printable(model.name), "holdout", n, errors / n)
        self.certified = partial(binomial_upper, errors, n)
        self.guesses = self._positions(said.classes, said.guesses)
        self.assumptions += [_NEVER_SAW, *tested.assumptions]
        self.warnings += [*tested.warnings, *said.warnings]


def _certificate_or_path(path: Path) -> Certificate | Path:
    if path.name in File.ARTEFACTS and (path.parent / File.CERTIFICATE).is_file():
        raise InputError(
            f"{path} belongs to a certificate, and so has learned from its training data. Give the "
            f"folder: {argument('surrogate', str(path.parent))}."
        )
    of_transformers = (path / "config.json").is_file() and not (path / File.CERTIFICATE).exists()
    if path.name == File.CERTIFICATE or (path.is_dir() and not of_transformers):
        return load_certificate(path)
    return path


def _changed_settings(estimator: Any) -> Iterator[tuple[str, Any]]:
    """Each setting that is not at its default, with that default. A search tunes itself again."""
    from sklearn.model_selection._search import BaseSearchCV

    parts = {"": estimator} | {f"{key}__": x for key, x in estimator.get_params().items()}
    searches = tuple(path for path, part in parts.items() if isinstance(part, BaseSearchCV))
    for path, part in parts.items():
        if not hasattr(part, "get_params") or inspect.isclass(part) or path.startswith(searches):
            continue
        defaults = {
            key: parameter.default
            for kind in reversed(type(part).__mro__)
            if "__init__" in vars(kind)
            for key, parameter in inspect.signature(vars(kind)["__init__"]).parameters.items()
        }
        for key, value in part.get_params(deep=False).items():
            plain = key not in _KEPT and not hasattr(value, "get_params")
            if plain and repr(value) != repr(defaults.get(key)):
                yield path + key, defaults.get(key)


def _architecture(certificate: Certificate) -> str:
    recipe = certificate.recipe
    kind = _KINDS.get(recipe.arch, f"the network {recipe.arch}")
    return kind if recipe.features in (None, "none") else f"{kind} on {recipe.features} features"


def _recipe_in(name: str) -> dict[str, str | None]:
    """What `_architecture` named. A stored name must never lead to a file, so few are read."""
    if name == _KINDS[Arch.TREES]:
        return {"arch": Arch.TREES}
    found = re.match(r"the network ([a-z]+(?::[\d,]+)?)(?: on (gabor|scattering) features)?$", name)
    return {"arch": found[1], "features": found[2]} if found else {}
