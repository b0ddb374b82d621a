"""A model as the graph's side sees it, and the check of a captured graph against its source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genbound._base.errors import InputError, blame, summary, trying
from genbound._base.notes import Note
from genbound._data.labels import Array
from genbound._data.rows import join
from genbound._models.model import (
    Convert,
    Path,
    UserModel,
    as_answers,
    find_output,
    fitting_shape,
    select,
)
from genbound._network.network import Network
from genbound._network.ops import NoRuleError, Shape

_TOLERANCE = 5e-4

Capture = Callable[[Any, Path, Shape], Network]
"""From what a model is called with, the output that counts and one example's shape, its graph."""


@dataclass(frozen=True, kw_only=True)
class ReadModel:
    """A model on examples of one shape. Errors are counted by a `Predictor`, never here."""

    source: UserModel
    input_shape: Shape
    convert: Convert
    example: Array
    """A few rows that it runs on."""
    output: Path
    reader: Capture
    warnings: tuple[Note, ...] = ()

    @property
    def name(self) -> str:
        """The model's file or type."""
        return self.source.name

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """Its own labels, in output order."""
        return self.source.classes

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of its features."""
        return self.source.columns

    @property
    def epsilon(self) -> float:
        """The relative rounding error of its arithmetic."""
        return self.source.epsilon(self.example)

    @property
    def outputs(self) -> int:
        """Scores for each example."""
        return self.run(torch.tensor(self.example)).shape[1]

    def capture(self) -> Network:
        """Its graph in float64, not yet checked against `run`. Raises `NoRuleError`."""
        with self.source.running():
            return self.reader(self.convert(self.example), self.output, self.input_shape)

    def run(self, x: Tensor) -> Tensor:
        """The source's own scores, one row for each example."""
        rows = x.detach().cpu().numpy()
        rows = rows if len(rows) > 1 else join([rows, rows])  # A `squeeze()` may fail on one.
        with self.source.running():
            scores = select(self.source.scores(self.convert(rows)), self.output)
        return torch.tensor(as_answers(scores, len(rows)).reshape(len(rows), -1)[: len(x)])


def without_data(
    source: UserModel, shapes: Sequence[Shape], reader: Capture, output: str | int | None = None
) -> ReadModel:
    """The model at its own input shape or the first of `shapes` that fits.

    Its example holds whole numbers only if the model takes no others.
    """
    found = []

    def attempt(shape: Shape) -> None:
        errors: list[Exception] = []
        for example in (np.full((2, *shape), 0.5, np.float32), np.ones((2, *shape), np.int64)):
            for convert in source.conversions(example):
                with trying(errors):
                    found.append((convert, example, source.call(convert(example))))
                    return
        raise errors[0] if errors else ValueError("it takes no array of numbers")

    with source.running():
        shapes = [source.input_shape] if source.input_shape else shapes
        shape = fitting_shape(source.name, shapes, attempt)
    convert, example, returned = found[0]
    with blame(f"{source.name} gives no scores"):
        path = find_output(returned, 2, output)
    return ReadModel(
        source=source,
        input_shape=shape,
        convert=convert,
        example=example,
        output=path,
        reader=reader,
    )


def captured(model: ReadModel) -> Network:
    """The model's graph, with finite weights. Raises `NoRuleError` where there is none."""
    network = model.capture()
    for layer in network.layers:
        if not all(x.isfinite().all() for x in (layer.weight, layer.bias) if x is not None):
            raise InputError(f"{model.name}: layer {layer.name} holds NaN or infinite weights.")
    return network.to("cpu")


def checked_network(model: ReadModel, x: Tensor) -> Network:
    """The model's graph, if it gives the source's outputs on the rows `x`. Else `NoRuleError`."""
    network = captured(model)
    with blame(f"{model.name} failed on the data"):
        theirs = model.run(x).double()
    try:
        logits = network(x.double())
    except RuntimeError as error:
        raise NoRuleError(f"the graph read from it does not run: {summary(error)}") from error
    ours = network.ending.function(logits).reshape(len(x), -1) if network.ending else logits
    relative = max(_TOLERANCE, 64 * model.epsilon)
    allowed = relative * torch.maximum(logits.abs().max(), theirs.abs().max() / 256)
    # A large scale would excuse any difference between probabilities, which cannot pass 1.
    allowed = torch.minimum(allowed, 64 * relative * theirs.abs().max())
    if ours.shape != theirs.shape or not bool(((ours - theirs).abs() <= allowed).all()):
        raise NoRuleError("the graph read from the model does not give the model's own outputs")
    return network
