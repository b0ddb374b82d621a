"""A model together with its data: the model's own answers and, where it has one, its graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from genbound._analyze.cutting import Cut, find_cut, read_tail
from genbound._analyze.data import Data
from genbound._analyze.frozen import shared_weights
from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt, settle
from genbound._base.options import Options
from genbound._certify import names
from genbound._data.checks import unscaled_bytes
from genbound._data.examples import Examples
from genbound._data.labels import Array
from genbound._data.sample import Sample
from genbound._models.evaluation import Answers, evaluate
from genbound._models.kinds.module import TorchModule
from genbound._models.model import UserModel
from genbound._models.opening import open_model
from genbound._models.predictor import Predictor, open_predictor
from genbound._models.torch.devices import open_device
from genbound._models.unseen import fits_all, sign_of_having_seen
from genbound._network.layers import (
    Reference,
    found_records,
    head_difference,
    layer_norms,
    layer_records,
    reference_layers,
)
from genbound._network.lipschitz import Lipschitz, lipschitz_bounds
from genbound._network.margins import RowMargins, batch_rows, graph_margins, margins
from genbound._network.network import Network
from genbound._network.ops import SLACK, NoRuleError
from genbound._network.readers.read import (
    NEEDS_NUMBERS,
    at_threshold,
    checked_network,
    first_rows,
    read_model,
    read_network,
)
from genbound._results.result import Counts, Layer
from genbound.theory._profile import Bound, NotApplicable, Profile

_FROZEN = Note(
    "frozen-part",
    "The layers whose weights did not change are treated as a fixed feature extractor. They never "
    "saw the training data, and it did not decide which layers to freeze.",
)


class Applied(NamedTuple):
    """One theorem, applied to one subject."""

    at: Callable[[float], Bound]
    """Its bound at any δ."""
    choice: tuple[float, ...] = ()
    """What its search chose. Given this, the theorem needs no search."""


class Withdrawn(NotApplicable):
    """A bound was given up after a look at the data, so it keeps its share of δ."""


_UNSEEN = Note("unseen-init", "The initialisation never saw the training data.")

_SAME, _NEAR = 1e-6, 0.05
_MOST_ROWS = 4096


@dataclass(frozen=True)
class Start:
    """How a model compares with its initialisation."""

    moved: float = math.inf
    """The distance between their weights, as a share of the trained weights' norm."""
    sign: str = ""
    """What the initialisation's answers give away."""

    @property
    def same(self) -> bool:
        """Whether the weights differ by no more than rounding."""
        return self.moved <= _SAME

    @property
    def near(self) -> bool:
        """Whether the initialisation has nearly the trained weights."""
        return self.moved < _NEAR

    def check(self) -> None:
        """Refuse an initialisation that shows a sign of having seen the training rows."""
        remedy = f"Give the weights that training started from, or leave {argument('init')} out."
        if self.same:
            raise InputError(f"{argument('init')} is the trained model itself. {remedy}")
        sign = f"is within {_NEAR * 100:.0f} % of the trained weights" if self.near else self.sign
        if sign:
            evidence = f"{argument('init')} {sign}, so it seems to have seen the training data."
            doubt("suspicious-init", evidence, remedy)
        settle()


@dataclass(frozen=True, eq=False)
class Subject:
    """What `analyze` and `measures` work on. The norms are computed once, when first used."""

    predictor: Predictor
    options: Options
    data: Data
    device: torch.device
    tight: bool
    trained_on: Answers | None
    """The model's answers on `data.train`. Every count of errors comes from these or `held`."""
    held: Answers | None
    init: UserModel | None
    start: Start
    """What the comparison with `init` showed."""
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]
    network: Network | None = None
    """In float64 on the CPU. It decides as the model does; `obstacle` says why there is none."""
    obstacle: str = ""
    reference: Reference = ()
    rows: RowMargins | None = None
    """The network's margins on `train`."""
    features: Examples | None = None
    """What a frozen part makes of `train`. The network is then only the rest of the model."""
    uncut: str = ""
    """Why the model's trained part could not be set apart from its frozen part."""
    withdrawn: bool = False
    """Whether there was a network until it had been compared with the model on every row."""

    @property
    def settings(self) -> int:
        """How many settings a search on the training data chose the model from."""
        return self.predictor.model.candidates

    @property
    def takes_init(self) -> bool:
        """Whether the model is of a kind that can be compared with its initialisation."""
        model = self.predictor.model
        return isinstance(model, TorchModule) or hasattr(model, "proto")

    @property
    def may_be_frozen(self) -> bool:
        """Whether the model shows frozen weights, or has no bound unless some are frozen."""
        model = self.predictor.model
        weights = model.source.parameters() if isinstance(model, TorchModule) else ()
        return self.network is None or any(not x.requires_grad for x in weights)

    @property
    def is_certified(self) -> bool:
        """Whether the model is a file in a certificate's folder."""
        source = self.predictor.model.source
        return isinstance(source, Path) and source.with_name(names.CERTIFICATE).exists()

    @cached_property
    def held_losses(self) -> Array:
        """Whether each held-out row is wrong or, with groups, each group's share of wrong rows."""
        assert self.held is not None
        if (groups := self.data.holdout_groups) is None:
            return self.held.wrong
        return np.bincount(groups.codes, self.held.wrong) / np.bincount(groups.codes)

    @cached_property
    def examples(self) -> Examples:
        """The training data as the network takes it."""
        assert self.data.train is not None
        return self.features or self.predictor.examples(self.data.train)

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The layers with their operator norms: the network's, or else a module's own."""
        if self.network is None:
            return self._found_layers[0]
        return layer_records(self.network.to(self.device), tight=self.tight, spectra=True)

    @property
    def other_parameters(self) -> tuple[str, ...]:
        """For a module without a graph, the parameters that are in none of its layers."""
        return self._found_layers[1] if self.network is None else ()

    def lipschitz(self, *, as_stored: bool) -> Lipschitz:
        """Bounds on the Lipschitz constant, of the whole model or only of its graph."""
        if self.network is None:
            return Lipschitz()
        whole = as_stored and self.features is None and self.predictor.model.backbone is None
        steps = self.predictor.preprocessing if whole else None
        return lipschitz_bounds(self.network.to(self.device), self.layers, steps, tight=self.tight)

    @cached_property
    def _found_layers(self) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
        model = self.predictor.model
        if not isinstance(model, TorchModule) or model.batch:
            return (), ()
        example = self.predictor.first_feed.example()
        return found_records(model, example, self.device, tight=self.tight, spectra=True)

    @cached_property
    def profile(self) -> Profile:
        """All that the theorems on norms need. `NotApplicable` without a graph or its margins."""
        if self.network is None or self.rows is None:
            raise NotApplicable(
                self.obstacle or f"it needs the training data ({argument('train')})"
            )
        head = head_difference(self.network)
        return Profile(
            self.network.graph(),
            layer_norms(self.network, self.layers, self.reference),
            self.rows.margins,
            self.rows.input_norms,
            None if head is None else float(head) * SLACK,
        )


def counts_of(answers: Answers) -> Counts:
    """The rows of a labelled sample, and the errors among them."""
    return Counts(answers.n, int(answers.errors.sum()))


@dataclass(frozen=True)
class _Reading:
    """A graph that gives the model's outputs on a few rows, or why there is none."""

    network: Network | None
    obstacle: str = ""
    initial: Network | None = None
    """The graph of `init`, if it has the same layers."""
    cut: Cut | None = None
    """The frozen part, if the graph is only what follows it."""
    uncut: str = ""


def open_subject(
    model: Any,
    data: Data,
    options: Options,
    *,
    init: Any = None,
    device: str | torch.device = "cpu",
    tight: bool = False,
    whole: bool = False,
) -> Subject:
    """Run a model on its samples, having first raised all that is wrong with them.

    A frozen front counts as data, unless the `whole` model is asked for.
    """
    place, train = open_device(device), data.train
    samples = [sample for sample in (train, data.holdout) if sample is not None]
    predictor = open_predictor(model, samples, options)
    if shared := shared_weights(predictor.model.source, init):
        remedy = f"Give a copy.deepcopy from before training, or leave {argument('init')} out."
        doubt("shared-init", f"{shared}, so it cannot be used.", remedy)
    start = None if init is None or shared else _open_init(init, predictor, options)
    settle()
    if whole or train is None:
        reading = _read_graph(predictor, samples, start, options)
    else:
        from_state = not isinstance(init, torch.nn.Module) and options.get("arch") is None
        reading = _read_trained_part(predictor, samples, start, options, from_state)

    answers = {sample: evaluate(predictor, sample) for sample in samples}
    settle()
    rows, features, withdrawn = None, {}, False
    try:
        if cut := reading.cut:
            features = {x: cut.examples(predictor, x, said) for x, said in answers.items()}
        rows = _margins(reading.network, predictor, answers, train, place, features)
    except NoRuleError as error:
        reading, features, withdrawn = _Reading(None, str(error)), {}, True

    network, initial, compared = reading.network, reading.initial, Start()
    reference: Reference = () if network is None else (None,) * len(network.layers)
    if network is not None and initial is not None:
        reference = reference_layers(network, initial)
    if network is not None and initial is not None and train is not None:
        # Rows in groups are not independent, so they give no test of significance.
        tested = samples[:1] if data.group else samples
        examples = [features.get(sample) or predictor.examples(sample) for sample in tested]
        compared = _compare_with_start(network, initial, reference, *examples)
    assumptions, warnings = _notes(predictor, reading, answers)
    return Subject(
        predictor=predictor,
        options=options,
        data=data,
        device=place,
        tight=tight,
        trained_on=answers[train] if train else None,
        held=answers[data.holdout] if data.holdout else None,
        init=start,
        assumptions=assumptions,
        warnings=tuple(dict.fromkeys((*warnings, *data.notes))),
        network=network,
        obstacle=reading.obstacle,
        reference=reference,
        rows=rows,
        features=features.get(samples[0]),
        uncut=shared or reading.uncut,
        withdrawn=withdrawn,
        start=compared,
    )


def _notes(
    predictor: Predictor, reading: _Reading, answers: dict[Sample, Answers]
) -> tuple[tuple[Note, ...], list[Note]]:
    """The assumptions and the warnings that came of reading the model and running it."""
    network, cut = reading.network, reading.cut
    stages = [stage.note for stage in network.stages] if network else []
    assumptions = [*predictor.assumptions, *(x for y in answers.values() for x in y.assumptions)]
    warnings = [*predictor.warnings, *(x for y in answers.values() for x in y.warnings)]
    if cut is not None:
        assumptions.append(_FROZEN)
    if reading.initial is not None or (cut is not None and cut.weights):
        assumptions.append(_UNSEEN)
    if network is not None and network.ending:
        warnings.append(network.ending.note)
    if not (predictor.model.preprocesses or stages) and predictor.first_feed.shaping is not None:
        warnings += unscaled_bytes(next(iter(answers)), predictor.preprocessing)
    return tuple(dict.fromkeys((*assumptions, *stages))), warnings


def _open_init(init: Any, predictor: Predictor, options: Options) -> UserModel:
    model, shaping = predictor.model.source, predictor.first_feed.shaping
    like = model if isinstance(model, torch.nn.Module) else None
    shapes = [] if shaping is None else [shaping.input_shape]
    return open_model(init, options | {"weights": None}, shapes, like=like)


def _read_trained_part(
    predictor: Predictor,
    samples: list[Sample],
    init: UserModel | None,
    options: Options,
    from_state: bool,
) -> _Reading:
    """The graph of what follows a frozen part, or else of the whole model.

    A front without weights is set apart only where the whole model has no graph.
    """
    whole = cache(lambda: _read_graph(predictor, samples, init, options))
    if init is None and whole().network is not None:
        return whole()
    try:
        cut = find_cut(predictor, samples[0], init, from_state=from_state)
        if cut is None or (not cut.weights and whole().network is not None):
            return whole()
        network, initial = read_tail(cut, predictor, samples)
        return _Reading(at_threshold(network, predictor.threshold), initial=initial, cut=cut)
    except NoRuleError as error:
        return replace(whole(), uncut="" if init is None else str(error))


def _read_graph(
    predictor: Predictor, samples: list[Sample], init: UserModel | None, options: Options
) -> _Reading:
    try:
        network = read_network(predictor, samples)
    except NoRuleError as error:
        return _Reading(None, str(error))
    if init is None:
        return _Reading(network)
    start = read_model(init, [network.input_shape], options)
    if math.prod(start.input_shape) != math.prod(network.input_shape):
        raise InputError(
            f"{argument('init')} takes examples of shape {start.input_shape}, the model "
            f"{network.input_shape}."
        )
    try:
        probe = first_rows(predictor, samples)
        with torch.no_grad():
            initial = checked_network(start, probe.reshape(len(probe), *start.input_shape))
    except NoRuleError as error:
        raise InputError(f"Cannot read the layers of {argument('init')}: {error}.") from error
    reference_layers(network, initial)  # Refuses other layers before the long work.
    return _Reading(network, initial=initial)


def _margins(
    network: Network | None,
    predictor: Predictor,
    answers: dict[Sample, Answers],
    train: Sample | None,
    device: torch.device,
    features: dict[Sample, Examples],
) -> RowMargins | None:
    """The margins on `train`, if the graph decides as the model does on every row given."""
    if network is None:
        return None
    if any(found.one_at_a_time for found in answers.values()):
        raise NoRuleError("the model's answers depend on chance or on the rest of the batch")
    if train is None:
        return None
    found = {}
    for sample, said in answers.items():
        epsilon = predictor.model.epsilon(sample.first)
        try:
            examples = features.get(sample) or predictor.examples(sample)
            found[sample] = graph_margins(network, examples, said, epsilon, device)
        except InputError as error:
            raise NoRuleError(NEEDS_NUMBERS) from error
    return found[train]


@torch.no_grad()
def _compare_with_start(
    network: Network,
    initial: Network,
    reference: Reference,
    train: Examples,
    fresh: Examples | None = None,
) -> Start:
    """Compare the weights, and count the initialisation's errors on training and `fresh` rows."""
    pairs = [
        ((layer.unfolded or layer).weight, start.weight)
        for layer, start in zip(network.layers, reference, strict=True)
        if start is not None
    ]
    if not pairs:
        return Start()
    moved = math.hypot(*(float((now - before).norm()) for now, before in pairs))
    size = math.hypot(*(float(now.norm()) for now, _ in pairs))
    quick, (x, y) = initial.to(None, torch.float32), _spaced_rows(train)
    counts = _errors(quick, x, y)
    other = None if fresh is None else _errors(quick, *_spaced_rows(fresh))
    if other is None and fits_all(counts):
        other = _errors_of_class_means(x.flatten(1), y)
        # Where classes lie far apart, random weights often fit every row as well.
        sign = "" if fits_all(other) else sign_of_having_seen(counts)
    else:
        sign = sign_of_having_seen(counts, other)
    return Start(moved / size if size else math.inf, sign)


def _spaced_rows(examples: Examples) -> tuple[Tensor, Tensor]:
    stride, seen, inputs, labels = -(-examples.n // _MOST_ROWS), 0, [], []
    for batch in examples.batches(256):
        picked, seen = slice(-seen % stride, None, stride), seen + len(batch.y)
        inputs.append(batch.x[picked].astype(np.float32))
        labels.append(batch.y[picked])
    return torch.from_numpy(np.concatenate(inputs)), torch.from_numpy(np.concatenate(labels))


def _errors(network: Network, x: Tensor, y: Tensor) -> Counts:
    rows = batch_rows(max(node.size for node in network.nodes), x.device)
    logits = torch.cat([network(part) for part in x.reshape(-1, *network.input_shape).split(rows)])
    return Counts(len(y), int((~(margins(logits, y) > 0)).sum()))


def _errors_of_class_means(x: Tensor, y: Tensor) -> Counts:
    """The errors on half of the rows of the nearest class mean, taken from the other half."""
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    taught, tested = order.chunk(2)
    labels = y[taught].unique()
    means = torch.stack([x[taught[y[taught] == label]].mean(0) for label in labels])
    guesses = labels[torch.cdist(x[tested], means).argmin(1)]
    return Counts(len(tested), int((guesses != y[tested]).sum()))
