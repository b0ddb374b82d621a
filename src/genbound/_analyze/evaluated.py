"""A model run on its data: the samples, the model's own answers and, if it has one, its graph."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._analyze.frozen import MOST_VALUES, Cut, find_cut, no_cut, shared_weights
from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt, settle
from genbound._base.options import Options
from genbound._certify.recipe import stream
from genbound._data.checks import check_rows, unscaled_bytes
from genbound._data.examples import Examples, Preprocessing
from genbound._data.labels import Array
from genbound._data.rows import count, join, take
from genbound._data.sample import (
    Membership,
    Sample,
    check_order,
    open_groups,
    open_sample,
    table_of,
)
from genbound._models.answers import fits_all, sign_of_having_seen
from genbound._models.evaluation import evaluate
from genbound._models.model import UserModel
from genbound._models.opening import open_model
from genbound._models.predictor import open_predictor, sample_for
from genbound._models.torch.module import TorchModule, open_device
from genbound._network import read
from genbound._network.layers import (
    Reference,
    found_records,
    head_difference,
    layer_norms,
    layer_records,
    reference_layers,
)
from genbound._network.margins import RowMargins, batch_rows, graph_margins, margins
from genbound._network.network import Network
from genbound._network.ops import SLACK, NoRuleError
from genbound._results.result import Counts, Layer
from genbound.theory._profile import NotApplicable, Profile

_NAMES = {
    "train": "the training data",
    "holdout": "the held-out data",
    "unlabelled": "the unlabelled data",
}
_FROZEN = Note(
    "frozen-part",
    "The layers whose weights did not change are treated as a fixed feature extractor. They never "
    "saw the training data, and it did not decide which layers to freeze.",
)
_UNSEEN = Note("unseen-init", "The initialisation never saw the training data.")
_Graphs = tuple[Network | None, Network | None]
"""Of the model and of its initialisation, each checked on a few rows."""
SAME, NEAR = 1e-6, 0.05
"""The values of `moved` up to which weights differ only by rounding, and are suspiciously close."""


class Data:
    """The samples by role, opened and, if `checked`, searched for evidence of dependent rows.

    The theorems need independent rows. One random row from each group is such a sample, and a
    model's error on it is the average over groups. So `independent` holds only those rows, and so
    does `train`. The held-out bound and the surrogate can use every row, which `samples` holds.
    The `model` is opened first, since a column that it names is no label. Only bare weights wait,
    since their layers depend on the data's shape.
    """

    def __init__(
        self,
        options: Options,
        train: Any,
        holdout: Any = None,
        unlabelled: Any = None,
        *,
        model: Any = None,
        group: Any = None,
        seed: int = 0,
        checked: bool = True,
    ) -> None:
        if train is None and holdout is None:
            raise InputError(
                f"Give the model's data: {argument('train')}, {argument('holdout')} or both."
            )
        if unlabelled is not None and train is None:
            raise InputError(
                f"{argument('unlabelled')} needs the labelled training data as well, to certify a "
                f"surrogate on: {argument('train')}."
            )
        waits = model is None or options.get("arch")
        self.model = model if waits else open_model(model, options, [])
        given = zip(_NAMES, (train, holdout, unlabelled), strict=True)
        self.given = {role: data for role, data in given if data is not None}
        self.samples: dict[str, Sample] = {}
        self.groups: dict[str, Membership] = {}
        for role, by in _grouping(group, list(self.given)).items():
            self._open(role, options, self.model, by)
        self.independent = self.samples | {x: self._one_of_each(x, seed) for x in self.groups}
        self.train, self.holdout = self.independent.get("train"), self.samples.get("holdout")
        self.group = next((found.name for found in self.groups.values()), None)
        self.warnings: list[Note] = []
        if checked:
            self._check(self.model.columns if isinstance(self.model, UserModel) else None)

    def _open(self, role: str, options: Options, model: Any, by: Any) -> None:
        # A `drop` or a `sheet` has to apply to the first sample only.
        data, reading = self.given[role], dict[str, Any](name=_NAMES[role], main=not self.samples)
        table = table_of(data, options, **reading) if isinstance(by, str) else None
        reading["aside"] = [by] if isinstance(by, str) else []
        reader = partial(sample_for, model) if isinstance(model, UserModel) else open_sample
        if role == "unlabelled":
            train = self.samples["train"]
            options, reading["labelled"] = options | {"label": train.label}, False
            if train.columns:  # None of these is a label, whatever its name.
                reader = partial(open_sample, inputs=train.columns)
        self.samples[role] = reader(data if table is None else table, options, **reading)
        if by is not None:
            check_order("group", by, data)
            self.groups[role] = open_groups(by, table, self.samples[role].n)

    def _one_of_each(self, role: str, seed: int) -> Sample:
        codes = self.groups[role].codes
        order, chosen = stream(seed, "groups").permutation(len(codes)), np.zeros(len(codes), bool)
        chosen[order[np.unique(codes[order], return_index=True)[1]]] = True
        return some_rows(self.samples[role], chosen)

    def _check(self, inputs: tuple[str, ...] | None) -> None:
        train = {"train": self.samples.get("train"), "train_groups": self.groups.get("train")}
        checks: dict[str, Any] = {
            "train": {"inputs": inputs},
            "holdout": {"inputs": inputs, "held_out": True, **train},
            "unlabelled": {"like_train": True, **train},
        }
        for role, sample in self.samples.items():
            self.warnings += check_rows(sample, groups=self.groups.get(role), **checks[role])


def _grouping(group: Any, roles: list[str]) -> dict[str, Any]:
    """For each sample, the column or the values that give its groups, or `None`."""
    if isinstance(group, Mapping):
        if {role for role in group if group[role] is not None} == set(roles):
            return {role: group[role] for role in roles}
    elif isinstance(group, str | None) or len(roles) == 1:
        return dict.fromkeys(roles, group)
    wanted = ", ".join(f"{role!r}: …" for role in roles)
    raise InputError(f"{argument('group')} needs the groups of every sample, as in {{{wanted}}}.")


def some_rows(sample: Sample, chosen: NDArray[np.bool_]) -> Sample:
    """The chosen rows of a sample, in memory. Messages still give their places in the whole."""
    inputs, labels, places = [], [], np.flatnonzero(chosen)
    for start, x, y in sample.chunks():
        keep = np.flatnonzero(chosen[start : start + count(x)])
        inputs.append(take(x, keep))
        labels += [] if y is None else [y[keep]]
    chunk = join(inputs), np.concatenate(labels) if labels else None
    return replace(
        sample,
        n=len(places),
        read=lambda: iter([chunk]),
        place=lambda row: sample.place(int(places[row])),
    )


class EvaluatedModel:
    """What `analyze` and `measures` work on. All that is wrong with the data is raised first.

    A frozen front counts as data, unless the `whole` model is asked for. The norms are computed
    once, when they are first used.

    Attributes:
        trained_on, held: The model's own answers, from which every count of errors comes.
        network: In float64 on the CPU. It decides as the model does, and is only the trained tail
            if there is a `cut`. `obstacle` says why there is none.
        examples, rows: The training data as the network takes it, and its margins on them.
        uncut: Why the model's trained part could not be set apart from its frozen part.
        withdrawn: Whether there was a network until it was compared with the model on every row.
    """

    def __init__(
        self,
        model: Any,
        data: Data,
        options: Options,
        *,
        init: Any = None,
        device: str | torch.device = "cpu",
        tight: bool = False,
        whole: bool = False,
    ) -> None:
        self.data, self.options, self.device, self.tight = data, options, open_device(device), tight
        self.samples = [sample for sample in (data.train, data.holdout) if sample is not None]
        self.predictor = open_predictor(model, self.samples, options)
        self.model = self.predictor.model
        self.takes_init = isinstance(self.model, TorchModule) or hasattr(self.model, "proto")
        self.obstacle, self.uncut = "", shared_weights(self.model.source, init)
        if self.uncut:
            remedy = f"Give a copy.deepcopy from before training, or leave {argument('init')} out."
            doubt("shared-init", f"{self.uncut}, so it cannot be used.", remedy)
        self.init = None if init is None or self.uncut else self._open_init(init)
        settle()
        self.cut: Cut | None = None
        from_state = not isinstance(init, torch.nn.Module) and options.get("arch") is None
        tail = None if whole or data.train is None else self._find_tail(from_state)
        self.network, self._initial = tail or self._whole_graphs

        self._answers = {sample: evaluate(self.predictor, sample) for sample in self.samples}
        self.trained_on = self._answers[data.train] if data.train else None
        self.held = self._answers[data.holdout] if data.holdout else None
        settle()
        try:
            self.rows, self.withdrawn = self._margins(), False
        except NoRuleError as error:
            self.network = self._initial = self.cut = self.rows = None
            self.obstacle, self.withdrawn = str(error), True
        self.reference: Reference = (None,) * len(self.network.layers if self.network else ())
        if self.network and self._initial:
            self.reference = reference_layers(self.network, self._initial)
        self.assumptions, self.warnings = self._notes()

    def _open_init(self, init: Any) -> UserModel:
        like = self.model.source if isinstance(self.model.source, torch.nn.Module) else None
        shapes = [shape] if (shape := self.predictor.first_feed.input_shape) else []
        return open_model(init, self.options | {"weights": None}, shapes, like=like)

    @cached_property
    def _whole_graphs(self) -> _Graphs:
        try:
            network = read.read_network(self.predictor, self.samples)
        except NoRuleError as error:
            self.obstacle = str(error)
            return None, None
        if self.init is None:
            return network, None
        try:
            probe = read.first_rows(self.predictor, self.samples)
            initial = _graph_on(probe, self.init, self.options)
        except NoRuleError as error:
            raise InputError(f"Cannot read the layers of {argument('init')}: {error}.") from error
        reference_layers(network, initial)  # This refuses other layers before the long work.
        return network, initial

    def _find_tail(self, from_state: bool) -> _Graphs | None:
        """A front without weights is set apart only where the whole model has no graph."""
        if self.init is None and self._whole_graphs[0]:
            return None
        try:
            cut = find_cut(self.predictor, self.init, from_state)
            if cut and (cut.has_weights or not self._whole_graphs[0]):
                graphs, self.cut = self._tail_graphs(cut), cut
                return graphs
        except NoRuleError as error:
            if self.init is not None:
                self.uncut = str(error)
        return None

    def _tail_graphs(self, cut: Cut) -> _Graphs:
        values, probe = sum(x.n for x in self.samples) * cut.first[0].size, torch.tensor(cut.first)
        if values > MOST_VALUES:
            size = f"the features would be {values:,} numbers, past the limit of {MOST_VALUES:,}"
            raise no_cut(cut.changed, size)
        try:
            network = read.at_threshold(_graph_on(probe, cut.tail, {}), self.predictor.threshold)
        except (InputError, NoRuleError) as error:
            raise no_cut(cut.changed, str(error).rstrip(".")) from error
        if cut.initial is not None:
            with suppress(InputError, NoRuleError):  # A backbone may have come with another head.
                reference_layers(network, initial := _graph_on(probe, cut.initial, {}))
                return network, initial
        return network, None

    def _margins(self) -> RowMargins | None:
        """The margins on the training data, if the graph decides as the model does on every row."""
        if self.network and any(said.one_at_a_time for said in self._answers.values()):
            raise NoRuleError("the model's answers depend on chance or on the rest of the batch")
        if self.network is None or self.data.train is None:
            return None
        found, self._examples = [], []
        for sample, said in self._answers.items():
            features = self.cut and self.cut.examples(self.predictor, sample, said)
            epsilon = self.model.epsilon(sample.first)
            try:
                self._examples.append(examples := features or self.predictor.examples(sample))
                found.append(graph_margins(self.network, examples, said, epsilon, self.device))
            except InputError as error:
                raise NoRuleError(read.NEEDS_NUMBERS) from error
        self.examples: Examples = self._examples[0]
        return found[0]

    def _notes(self) -> tuple[tuple[Note, ...], tuple[Note, ...]]:
        """The assumptions and the warnings that came of reading the model and running it."""
        network, answers = self.network, self._answers.values()
        stages = [stage.note for stage in network.stages] if network else []
        assumptions = [note for said in answers for note in said.assumptions]
        warnings = [note for said in answers for note in said.warnings]
        if self.cut:
            assumptions.append(_FROZEN)
        if self._initial or (self.cut and self.cut.has_weights):
            assumptions.append(_UNSEEN)
        if network and network.ending:
            warnings.append(network.ending.note)
        if not (self.model.preprocesses or stages) and self.predictor.first_feed.input_shape:
            warnings += unscaled_bytes(self.samples[0], Preprocessing.declared(self.options))
        warnings += self.data.warnings
        return tuple(dict.fromkeys(assumptions + stages)), tuple(dict.fromkeys(warnings))

    @cached_property
    def layers_and_others(self) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
        """The `layers` and, for a module without a graph, the parameters that are in none."""
        model, device, tight = self.model, self.device, self.tight
        if self.network is not None:
            return layer_records(self.network.to(device), tight=tight, spectra=True), ()
        if not isinstance(model, TorchModule) or model.batch:
            return (), ()
        example = self.predictor.first_feed.example()
        return found_records(model, example, device, tight=tight, spectra=True)

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers with their operator norms: the network's, or else a module's own."""
        return self.layers_and_others[0]

    @cached_property
    def profile(self) -> Profile:
        """All that the theorems on norms need. `NotApplicable` without a graph or its margins."""
        if self.network is None or self.rows is None:
            missing = f"it needs the training data ({argument('train')})"
            raise NotApplicable(self.obstacle or missing)
        head = head_difference(self.network)
        return Profile(
            self.network.graph(),
            layer_norms(self.network, self.layers, self.reference),
            self.rows.margins,
            self.rows.input_norms,
            None if head is None else float(head) * SLACK,
        )

    @cached_property
    def moved(self) -> float:
        """The weights' distance from their initialisation, as a share of their own norm."""
        trained = self.network.layers if self.network and self.rows else ()
        pairs = zip(trained, self.reference, strict=False)
        weights = [((now.unfolded or now).weight, start.weight) for now, start in pairs if start]
        distance = math.hypot(*(float((now - start).norm()) for now, start in weights))
        size = math.hypot(*(float(now.norm()) for now, _ in weights))
        return distance / size if size else math.inf

    def check_init(self) -> None:
        """Refuse an initialisation that shows a sign of having seen the training rows."""
        remedy = f"Give the weights that training started from, or leave {argument('init')} out."
        if self.moved <= SAME:
            raise InputError(f"{argument('init')} is the trained model itself. {remedy}")
        sign = ""
        if self.moved < NEAR:
            sign = f"is within {NEAR * 100:.0f} % of the trained weights"
        elif self._initial and self.rows and any(self.reference):
            # Rows in groups are not independent, so they give no test of significance.
            tested = [self.examples] if self.data.group else self._examples
            sign = _sign_in_answers(self._initial.to(None, torch.float32), *tested)
        if sign:
            evidence = f"{argument('init')} {sign}, so it seems to have seen the training data."
            doubt("suspicious-init", evidence, remedy)
        settle()


def _graph_on(probe: Tensor, model: UserModel, options: Options) -> Network:
    """The graph of an initialisation or of a tail, checked on a few rows."""
    shape = tuple(probe.shape[1:])
    found = read.read_model(model, [shape], options)
    if math.prod(found.input_shape) != math.prod(shape):
        raise InputError(
            f"{argument('init')} takes examples of shape {found.input_shape}, the model {shape}."
        )
    return read.checked_network(found, probe.reshape(len(probe), *found.input_shape))


def spaced_rows(
    examples: Examples, most: int, size: int, prepare: Callable[[Array], Tensor]
) -> tuple[Tensor, Tensor]:
    """At most `most` evenly spaced rows and their labels, prepared in batches of `size`."""
    stride, inputs, labels = -(-examples.n // most), [], []
    for index, batch in enumerate(examples.batches(size)):
        picked = np.arange(-index * size % stride, len(batch.y), stride)
        if len(picked):
            inputs.append(prepare(batch.x[picked]))
            labels.append(torch.from_numpy(batch.y[picked]))
    return torch.cat(inputs), torch.cat(labels)


@torch.no_grad()
def _sign_in_answers(initial: Network, *samples: Examples) -> str:
    """What the initialisation's errors on the training rows, and on any others, give away."""
    rows = [spaced_rows(x, 4096, 256, lambda x: torch.from_numpy(x).float()) for x in samples]
    size, counts = batch_rows(max(node.size for node in initial.nodes), torch.device("cpu")), []
    for x, y in rows:
        logits = torch.cat(list(map(initial, x.reshape(-1, *initial.input_shape).split(size))))
        counts.append(Counts(len(y), int((~(margins(logits, y) > 0)).sum())))
    # Where classes lie far apart, random weights often fit every row as well.
    if len(rows) == 1 and fits_all(counts[0]) and fits_all(_errors_of_class_means(*rows[0])):
        return ""
    return sign_of_having_seen(*counts)


def _errors_of_class_means(x: Tensor, y: Tensor) -> Counts:
    """The errors on half of the rows of the nearest class mean, taken from the other half."""
    learned, tested = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)).chunk(2)
    x, labels = x.flatten(1), y[learned].unique()
    means = torch.stack([x[learned[y[learned] == label]].mean(0) for label in labels])
    guesses = labels[torch.cdist(x[tested], means).argmin(1)]
    return Counts(len(tested), int((guesses != y[tested]).sum()))
