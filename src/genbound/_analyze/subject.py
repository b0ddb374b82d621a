"""A model together with its data: the model's own answers and, where it has one, its graph."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from genbound._analyze.cutting import Frozen, find_cut, read_tail
from genbound._analyze.frozen import shared_weights
from genbound._base.errors import InputError, argument
from genbound._base.notes import Note
from genbound._data.checks import unscaled_bytes
from genbound._data.examples import Examples
from genbound._data.sample import Sample, open_sample
from genbound._models.evaluation import Answers, evaluate
from genbound._models.kinds.module import TorchModule
from genbound._models.model import ModelOptions, UserModel
from genbound._models.opening import open_model
from genbound._models.predictor import Predictor, open_predictor
from genbound._models.torch.devices import open_device
from genbound._network.affine import Affine
from genbound._network.layers import (
    UNSEEN,
    Reference,
    census_records,
    check_unseen,
    head_difference,
    layer_norms,
    layer_records,
    reference_layers,
)
from genbound._network.lipschitz import Lipschitz, lipschitz_bounds
from genbound._network.margins import RowMargins, graph_margins
from genbound._network.network import Network
from genbound._network.ops import SLACK, NoRuleError, Reshape
from genbound._network.readers.model import checked_network
from genbound._network.readers.read import model_of, read_model
from genbound._results.result import Layer
from genbound.theory._profile import Graph, Profile

_PROBE_ROWS = 16
_INIT_ROWS = 256


@dataclass(frozen=True, eq=False)
class Subject:
    """What `analyze` and `measures` work on. The norms are computed once, when first used."""

    predictor: Predictor
    train: Sample | None
    holdout: Sample | None
    device: torch.device
    tight: bool
    trained_on: Answers | None
    """The model's own answers on `train`. Every count of errors comes from these or `held`."""
    held: Answers | None
    init: UserModel | None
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

    @cached_property
    def examples(self) -> Examples:
        """The training data as the network takes it."""
        assert self.train is not None
        return self.features or self.predictor.examples(self.train)

    @cached_property
    def graph(self) -> Graph:
        """The network's graph."""
        assert self.network is not None
        return self.network.graph()

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The layers with their operator norms: the network's, or else a module's own."""
        if self.network is None:
            return self._census[0]
        return layer_records(self.network.to(self.device), tight=self.tight, spectra=True)

    @property
    def other_parameters(self) -> tuple[str, ...]:
        """For a module without a graph, the parameters that are in none of its layers."""
        return self._census[1] if self.network is None else ()

    @cached_property
    def lipschitz(self) -> Lipschitz:
        """Bounds on the network's Lipschitz constant."""
        if self.network is None:
            return Lipschitz()
        return lipschitz_bounds(self.network.to(self.device), self.layers, tight=self.tight)

    @cached_property
    def _census(self) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
        model = self.predictor.model
        if not isinstance(model, TorchModule) or model.batch:
            return (), ()
        example = self.predictor.first_feed.example()
        return census_records(model, example, self.device, tight=self.tight, spectra=True)

    @cached_property
    def profile(self) -> Profile:
        """All that the theorems need. It takes a network and training data."""
        assert self.network is not None and self.rows is not None
        head = head_difference(self.network)
        return Profile(
            self.graph,
            layer_norms(self.network, self.layers, self.reference),
            self.rows.margins,
            self.rows.input_norms,
            None if head is None else float(head) * SLACK,
        )


@dataclass(frozen=True)
class _Reading:
    """A graph that gives the model's outputs on a few rows, or why there is none."""

    network: Network | None
    obstacle: str = ""
    reference: Reference = ()
    assumptions: tuple[Note, ...] = ()
    warnings: tuple[Note, ...] = ()
    frozen: Frozen | None = None
    uncut: str = ""


def open_subject(
    model: Any,
    train: Any = None,
    holdout: Any = None,
    *,
    init: Any = None,
    options: ModelOptions | None = None,
    label: str | None = None,
    layout: str | None = None,
    encoding: str | None = None,
    device: str | torch.device = "cpu",
    tight: bool = False,
    frozen_as_data: bool = False,
) -> Subject:
    """Run a model on its samples, having first raised all that is wrong with them."""
    if train is None and holdout is None:
        raise InputError(
            f"Give the model's data: {argument('train')}, {argument('holdout')} or both."
        )
    options, place = options or ModelOptions(), open_device(device)
    train, holdout = (
        None
        if data is None
        else open_sample(data, label=label, layout=layout, name=name, encoding=encoding)
        for name, data in (("the training data", train), ("the held-out data", holdout))
    )
    samples = [sample for sample in (train, holdout) if sample is not None]
    predictor = open_predictor(model, samples, options)
    start = None if init is None else _open_init(init, predictor)
    if frozen_as_data and train is not None:
        from_state = not isinstance(init, torch.nn.Module) and options.arch is None
        if shared := shared_weights(predictor.model.source, init):
            start = None
        reading = _read_trained_part(predictor, samples, start, from_state)
        if shared:
            unused = Note("shared-init", f"{shared}. This one was not used.")
            reading = replace(reading, uncut=shared, warnings=(*reading.warnings, unused))
    else:
        reading = _read_graph(predictor, samples, start)

    answers = {sample: evaluate(predictor, sample) for sample in samples}
    rows, features, withdrawn = None, {}, False
    try:
        if frozen := reading.frozen:
            features = {x: frozen.examples(predictor, x, said) for x, said in answers.items()}
        rows = _margins(reading.network, predictor, answers, train, place, features)
        if frozen:
            doubts = frozen.doubts(features[samples[0]])
            reading = replace(reading, warnings=reading.warnings + doubts)
    except NoRuleError as error:
        reading, features, withdrawn = _Reading(None, str(error)), {}, True
    scales_itself = predictor.model.preprocesses or (reading.network and reading.network.stages)
    assumed = [note for found in answers.values() for note in found.assumptions]
    warned = [note for found in answers.values() for note in found.warnings]
    if not scales_itself and predictor.first_feed.shaping is not None:
        warned += unscaled_bytes(samples[0], options.preprocessing)
    return Subject(
        predictor=predictor,
        train=train,
        holdout=holdout,
        device=place,
        tight=tight,
        trained_on=answers.get(train),
        held=answers.get(holdout),
        init=start,
        assumptions=tuple(dict.fromkeys((*predictor.assumptions, *assumed, *reading.assumptions))),
        warnings=tuple(dict.fromkeys((*predictor.warnings, *reading.warnings, *warned))),
        network=reading.network,
        obstacle=reading.obstacle,
        reference=reading.reference,
        rows=rows,
        features=features.get(samples[0]),
        uncut=reading.uncut,
        withdrawn=withdrawn,
    )


def _open_init(init: Any, predictor: Predictor) -> UserModel:
    model, shaping = predictor.model.source, predictor.first_feed.shaping
    like = model if isinstance(model, torch.nn.Module) else None
    shapes = [] if shaping is None else [shaping.input_shape]
    return open_model(init, replace(predictor.options, like=like), shapes)


def _read_trained_part(
    predictor: Predictor, samples: list[Sample], init: UserModel | None, from_state: bool
) -> _Reading:
    """The graph of what follows a frozen part, or else of the whole model.

    A front without weights is set apart only where the whole model has no graph.
    """
    whole = cache(lambda: _read_graph(predictor, samples, init))
    if init is None and whole().network is not None:
        return whole()
    try:
        cut = find_cut(predictor, samples[0], init, from_state=from_state)
        if cut is None or (not cut.weights and whole().network is not None):
            return whole()
        frozen = read_tail(cut, predictor, samples)
        network = _at_threshold(frozen.network, predictor.threshold)
    except NoRuleError as error:
        return replace(whole(), uncut="" if init is None else str(error))
    return _Reading(
        network,
        reference=frozen.reference,
        assumptions=(*frozen.assumptions, *(stage.note for stage in network.stages)),
        warnings=(network.ending.note,) if network.ending else (),
        frozen=frozen,
    )


def _read_graph(predictor: Predictor, samples: list[Sample], init: UserModel | None) -> _Reading:
    try:
        model = model_of(predictor)
        count = _PROBE_ROWS // len(samples)
        probe = torch.cat([_first_rows(predictor, sample, count)[0] for sample in samples])
        with torch.no_grad():
            network = _at_threshold(checked_network(model, probe), predictor.threshold)
    except NoRuleError as error:
        return _Reading(None, str(error))
    reading = _Reading(
        network,
        reference=(None,) * len(network.layers),
        assumptions=tuple(stage.note for stage in network.stages),
        warnings=(network.ending.note,) if network.ending else (),
    )
    return reading if init is None else _with_init(reading, init, predictor, samples[0])


def _at_threshold(network: Network, threshold: float | None) -> Network:
    """The network with the logit that changes sign where the model's one output passes `threshold`.

    The threshold may have been tuned on the sample, so it joins the last bias as a weight.
    """
    if threshold is None or threshold == (0.5 if network.ending else 0):
        return network
    last = next(node for node in reversed(network.nodes) if not isinstance(node.op, Reshape))
    if not isinstance(last.op, Affine) or (network.ending and not 0 < threshold < 1):
        raise NoRuleError(f"the threshold {threshold:g} cannot join the bias of a last layer")
    shift = math.log(threshold / (1 - threshold)) if network.ending else threshold
    bias = last.op.weight.new_zeros(1) if last.op.bias is None else last.op.bias
    return network.with_layers([*network.layers[:-1], replace(last.op, bias=bias - shift)])


def _with_init(
    reading: _Reading, init: UserModel, predictor: Predictor, sample: Sample
) -> _Reading:
    network = reading.network
    assert network is not None
    start = read_model(init, [network.input_shape], predictor.options)
    if math.prod(start.input_shape) != math.prod(network.input_shape):
        raise InputError(
            f"{argument('init')} takes examples of shape {start.input_shape}, the model "
            f"{network.input_shape}."
        )
    try:
        x, y = _first_rows(predictor, sample, _INIT_ROWS)
        with torch.no_grad():
            initial = checked_network(start, x.reshape(len(x), *start.input_shape)[:_PROBE_ROWS])
    except NoRuleError as error:
        raise InputError(f"Cannot read the layers of {argument('init')}: {error}.") from error
    reference = reference_layers(network, initial)
    with torch.no_grad():
        doubts = check_unseen(network, initial, reference, x, y)
    return replace(
        reading,
        reference=reference,
        assumptions=(*reading.assumptions, UNSEEN),
        warnings=reading.warnings + doubts,
    )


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
            raise NoRuleError(_needs_numbers(error)) from error
    return found[train]


def _first_rows(predictor: Predictor, sample: Sample, count: int) -> tuple[Tensor, Tensor]:
    try:
        batch = next(predictor.examples(sample).batches(count))
    except InputError as error:
        raise NoRuleError(_needs_numbers(error)) from error
    return torch.from_numpy(batch.x), torch.from_numpy(batch.y)


def _needs_numbers(error: InputError) -> str:
    return f"a graph needs finite numbers ({str(error).partition('. ')[0].rstrip('.')})"
