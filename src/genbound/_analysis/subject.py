"""A model together with its data: read, fitted to each other and checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from genbound._analysis.agreement import captured, check_agreement, rows_apart
from genbound._analysis.evaluation import (
    Evaluation,
    batch_rows,
    evaluate,
    network_judge,
    single_threshold,
    source_judge,
)
from genbound._analysis.layers import head_difference, layer_norms, layer_records
from genbound._analysis.reference import UNSEEN, Reference, check_unseen, reference_layers
from genbound._base.errors import InputError
from genbound._data.checks import unscaled_bytes
from genbound._data.classes import shared_classes
from genbound._data.examples import Examples, bind
from genbound._data.preprocessing import Preprocessing
from genbound._data.sample import Sample, open_sample
from genbound._formats.model import Model
from genbound._formats.read import Options, read_model
from genbound._network.devices import open_device
from genbound._network.network import Network
from genbound._network.ops import SLACK, NoRuleError, Shape
from genbound._records.analysis import Layer
from genbound._records.note import Note
from genbound._records.profile import Graph, Profile

_PROBE_ROWS = 16
_INIT_ROWS = 256
_MOST_INPUT = 2**26

_FIXED = Note("fixed-preprocessing", "--scale, --mean and --std were fixed without the sample.")


@dataclass(frozen=True, eq=False)
class Subject:
    """What `analyze` and `measures` work on. Each costly part is computed once, when first used."""

    model: Model
    network: Network | None
    """In float64 on the CPU, and checked against the model. `obstacle` says why there is none."""
    obstacle: str
    reference: Reference
    train: Examples | None
    holdout: Examples | None
    device: torch.device
    tight: bool
    threshold: float
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]

    def evaluate(self, examples: Examples) -> Evaluation:
        """One pass over a sample, by the graph if there is one and otherwise by the source."""
        if self.network is None or (examples is self.holdout and self._rounds_to_ties):
            judge = source_judge(self.model, examples.classes, self.threshold)
            largest = 16 * math.prod(examples.input_shape)
        else:
            with torch.no_grad():
                judge = network_judge(self.network, _first_rows(examples)[0], self.device)
            largest = max(node.size for node in self.network.nodes)
        return evaluate(examples, judge, batch_rows(largest, self.device))

    @property
    def _rounds_to_ties(self) -> bool:
        """Whether the model may tie where its graph does not, as two saturated sigmoids do."""
        squashes = self.network is not None and self.network.ending is not None
        return squashes or torch.finfo(self.model.precision).bits < 32

    @cached_property
    def trained_on(self) -> Evaluation:
        """The pass over the training data."""
        assert self.train is not None
        return self.evaluate(self.train)

    @cached_property
    def graph(self) -> Graph:
        """The network's graph."""
        assert self.network is not None
        return self.network.graph()

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The layers with their operator norms."""
        if self.network is None:
            return ()
        return layer_records(self.network.to(self.device), tight=self.tight, spectra=True)

    @cached_property
    def profile(self) -> Profile:
        """All that the theorems need. It takes a network and training data."""
        assert self.network is not None
        head = head_difference(self.network)
        return Profile(
            self.graph,
            layer_norms(self.network, self.layers, self.reference),
            self.trained_on.margins,
            self.trained_on.input_norms,
            None if head is None else float(head) * SLACK,
        )


def open_subject(
    model: Any,
    train: Any = None,
    holdout: Any = None,
    *,
    init: Any = None,
    options: Options | None = None,
    input_shape: str | Sequence[int] | None = None,
    label: str | None = None,
    classes: Any = None,
    layout: str | None = None,
    scale: Any = None,
    mean: Any = None,
    std: Any = None,
    device: str | torch.device = "cpu",
    tight: bool = False,
) -> Subject:
    """Read a model and its samples, and raise all that is wrong with them before the long work."""
    if train is None and holdout is None:
        raise InputError("Give the model's data: --train, --holdout or both.")
    options, place = options or Options(), open_device(device)
    preprocessing = Preprocessing.parse(scale, mean, std)
    given = {"the training data": train, "the held-out data": holdout}
    samples = [
        open_sample(data, label=label, layout=layout, name=name)
        for name, data in given.items()
        if data is not None
    ]
    source = read_model(model, parse_shape(input_shape) or possible_shapes(samples[0]), options)
    check_shape(source, input_shape)
    if source.preprocesses and not preprocessing.is_identity:
        raise InputError(
            f"{source.name} does its own preprocessing and takes the data as stored. Leave out "
            "--scale, --mean and --std."
        )
    if source.outputs is None and classes is None:
        classes = shared_classes(*samples)
    first = bind(
        samples[0],
        input_shape=source.input_shape,
        outputs=source.outputs,
        classes=classes,
        model_classes=source.classes,
        model_columns=source.columns,
        preprocessing=preprocessing,
    )
    bound = [first, *map(first.alike, samples[1:])]
    assumptions = [*source.assumptions, *(() if preprocessing.is_identity else (_FIXED,))]
    warnings = [note for examples in bound for note in examples.notes]

    probe = torch.cat([_first_rows(examples, _PROBE_ROWS // len(bound))[0] for examples in bound])
    network, obstacle, threshold = None, "", 0.0
    reference: Reference = ()
    with torch.no_grad():
        try:
            candidate = captured(source)
            check_agreement(source, candidate, probe)
        except NoRuleError as error:
            obstacle = str(error)
            source = rows_apart(source, probe)
            warnings += source.warnings
            if source.outputs == 1 and source.predict is None:
                threshold = single_threshold(source)
                reading = f"The model's one output means its second class above {threshold:g}."
                assumptions.append(Note("one-output", reading))
        else:
            network, reference = candidate, (None,) * len(candidate.layers)
            assumptions += [stage.note for stage in network.stages]
            if network.ending is not None:
                warnings.append(network.ending.note)
                threshold = 0.5 * (source.outputs == 1)
        if scale is None and not source.preprocesses and not (network and network.stages):
            warnings += unscaled_bytes(first)
        if init is not None:
            like = model if isinstance(model, torch.nn.Module) else None
            start = read_model(init, [source.input_shape], replace(options, like=like))
            if network is not None:
                initial = _initial_network(start, source.input_shape, probe)
                reference = reference_layers(network, initial)
                warnings += check_unseen(
                    network, initial, reference, *_first_rows(first, _INIT_ROWS)
                )
                assumptions.append(UNSEEN)
    return Subject(
        model=source,
        network=network,
        obstacle=obstacle,
        reference=reference,
        train=None if train is None else bound[0],
        holdout=None if holdout is None else bound[-1],
        device=place,
        tight=tight,
        threshold=threshold,
        assumptions=tuple(assumptions),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def parse_shape(shape: str | Sequence[int] | None) -> list[Shape]:
    """The shape of one example, from "3,32,32" or a sequence, in a list that may be empty."""
    if shape is None:
        return []
    parts = (
        shape.split(",") if isinstance(shape, str) else [shape] if isinstance(shape, int) else shape
    )
    texts = [str(part).strip() for part in parts]
    if not texts or not all(text.isdecimal() and int(text) for text in texts):
        raise InputError(
            f"--input-shape takes positive whole numbers, as in 3,32,32, not {shape!r}."
        )
    if math.prod(map(int, texts)) > _MOST_INPUT:
        raise InputError(f"--input-shape {shape} is past the limit of {_MOST_INPUT:,} values.")
    return [tuple(map(int, texts))]


def check_shape(model: Model, input_shape: str | Sequence[int] | None) -> None:
    """Refuse an `--input-shape` that contradicts the one a model records."""
    for shape in parse_shape(input_shape):
        if math.prod(shape) != math.prod(model.input_shape):
            raise InputError(
                f"{model.name} takes examples of shape {model.input_shape}, not {shape}."
            )


def possible_shapes(sample: Sample) -> list[Shape]:
    """What a model that records no input shape may take for this data, the likeliest first."""
    stored, natural, size = sample.shape or (1,), sample.natural_shape, math.prod(sample.shape)
    shapes = [natural, stored] if sample.layout else [stored, natural]
    shapes += [(size,), (1, *stored)]
    if len(stored) == 1 and math.isqrt(size) ** 2 == size:
        shapes.append((1, math.isqrt(size), math.isqrt(size)))
    return list(dict.fromkeys(shapes))


def _first_rows(examples: Examples, count: int = _PROBE_ROWS) -> tuple[Tensor, Tensor]:
    batch = next(examples.batches(count))
    return torch.from_numpy(batch.x), torch.from_numpy(batch.y)


def _initial_network(init: Model, shape: Shape, probe: Tensor) -> Network:
    if math.prod(init.input_shape) != math.prod(shape):
        raise InputError(f"--init takes examples of shape {init.input_shape}, the model {shape}.")
    try:
        network = captured(init)
        check_agreement(init, network, probe.reshape(len(probe), *init.input_shape))
    except NoRuleError as error:
        raise InputError(f"Cannot read the layers of --init: {error}.") from error
    return network
