"""From a model to its graph, which is checked against the model's own outputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from genbound._base.errors import InputError, reraise, summary, trying
from genbound._base.options import Options
from genbound._data.labels import Array
from genbound._data.rows import Sample, join
from genbound._models.kinds.estimator import Estimator
from genbound._models.kinds.module import TorchModule
from genbound._models.model import (
    Convert,
    Path,
    UserModel,
    as_answers,
    find_output,
    fitting_shape,
    select,
)
from genbound._models.opening import open_model
from genbound._models.predictor import Predictor
from genbound._models.torch.weights import DenseChain
from genbound._network.affine import Affine
from genbound._network.builder import Builder
from genbound._network.network import Network, assemble, no_rule
from genbound._network.ops import RELU, NoRuleError, Reshape, Shape
from genbound._network.readers.torch_reader import capture_module

NEEDS_NUMBERS = "the data holds text or missing values, and a graph needs finite numbers"
_PROBE_ROWS = 16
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


def read_model(model: Any, shapes: Sequence[Shape], options: Options) -> ReadModel:
    """Read a path, module, state dict or estimator where there is no data to try it on.

    `shapes` are those that one example might have, for a model that does not record its own.
    The example that it is read on holds whole numbers only if the model takes no others.
    """
    source = open_model(model, options, shapes)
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
    with reraise(f"{source.name} gives no scores"):
        path = find_output(returned, 2, options.get("output"))
    return ReadModel(
        source=source,
        input_shape=shape,
        convert=convert,
        example=example,
        output=path,
        reader=_reader(source),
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
    with reraise(f"{model.name} failed on the data"):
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


def model_of(predictor: Predictor) -> ReadModel:
    """A predictor's model, on its user's own first rows. `NoRuleError` if they are no numbers."""
    source, (sample, feed) = predictor.model, next(iter(predictor.feeds.items()))
    reader = _reader(source)
    if feed.shaping is not None:
        shape, convert = feed.shaping.input_shape, feed.convert
        example = feed.shaping.shaped(feed.arrange(feed.picked.first, 0))
    elif isinstance(source, Estimator):
        from genbound._network.readers.sklearn_reader import check_steps

        check_steps(source)
        batch = next(predictor.examples(sample).batches(2))
        shape, convert, example = batch.x.shape[1:], source.conversions(batch.x)[0], batch.x
    elif isinstance(source, TorchModule):
        tables = [name for name, x in source.source.named_modules() if isinstance(x, nn.Embedding)]
        if tables:
            raise no_rule([(name, "embedding") for name in tables])
        raise NoRuleError("the model takes text or several inputs, not one array of numbers")
    else:
        _no_layers()
    return ReadModel(
        source=source,
        input_shape=shape,
        convert=convert,
        example=example,
        output=feed.output,
        reader=reader,
    )


def read_network(predictor: Predictor, samples: Sequence[Sample]) -> Network:
    """The model's graph, checked against the model on the first rows. Else `NoRuleError`."""
    if predictor.cut is not None and predictor.threshold is None:
        raise NoRuleError("there is a rule for a threshold only on a model with one numeric output")
    with torch.no_grad():
        network = checked_network(model_of(predictor), first_rows(predictor, samples))
    return at_threshold(network, predictor.threshold)


def first_rows(predictor: Predictor, samples: Sequence[Sample]) -> Tensor:
    """A few rows of each sample, as the graph takes them."""
    count = _PROBE_ROWS // len(samples)
    try:
        batches = [next(predictor.examples(sample).batches(count)) for sample in samples]
    except InputError as error:
        raise NoRuleError(NEEDS_NUMBERS) from error
    return torch.cat([torch.from_numpy(batch.x) for batch in batches])


def at_threshold(network: Network, threshold: float | None) -> Network:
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


def _dense_chain(chain: DenseChain) -> Network:
    """The graph of bare dense weights, which needs no tracing."""
    layers: list[Any] = list(chain.layers)
    shape = (layers[0].in_features,)
    builder = Builder(torch.float64, torch.device("cpu"), [])
    x = builder.input(shape)
    for index, (name, layer) in enumerate(zip(chain.names, layers, strict=True)):
        x = builder.apply(RELU, x) if index else x
        builder.name = name
        bias = None if layer.bias is None else layer.bias.detach()
        x = builder.dense(x, layer.weight.detach(), bias)
    return assemble(x, shape)


def _reader(model: UserModel) -> Capture:
    if isinstance(model.source, DenseChain):
        return lambda *_: _dense_chain(model.source)
    if isinstance(model, TorchModule):
        return partial(capture_module, model.source, model.batch)
    if isinstance(model, Estimator):
        from genbound._network.readers.sklearn_reader import capture

        return lambda argument, output, shape: capture(model, shape)
    if hasattr(model, "proto"):
        from genbound._network.readers.onnx_reader import capture_onnx

        return lambda feeds, output, shape: capture_onnx(model, shape, feeds)  # type: ignore[arg-type]
    if isinstance(model.source, nn.Module):  # Keras on torch.
        return partial(capture_module, model.source, 0)
    return _no_layers


def _no_layers(*_: object) -> NoReturn:
    raise NoRuleError("only modules, ONNX files and scikit-learn's estimators have layers to read")
