"""From a model to its graph, which is checked against the model's own outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from genbound._base.errors import InputError, reraise, summary, trying
from genbound._base.options import Options
from genbound._data.examples import in_shape
from genbound._data.rows import Sample, read_pair
from genbound._models.estimator import Estimator
from genbound._models.model import find_output, fitting_shape
from genbound._models.opening import open_model
from genbound._models.predictor import Feed, Predictor
from genbound._models.torch.module import Arguments, TorchModule
from genbound._models.torch.weights import DenseChain
from genbound._network.builder import Builder
from genbound._network.network import Network, assemble, no_rule
from genbound._network.ops import RELU, Affine, NoRuleError, Reshape, Shape
from genbound._network.torch_reader import trace

NEEDS_NUMBERS = "the data holds text or missing values, and a graph needs finite numbers"
_NO_LAYERS = "only modules, ONNX files and scikit-learn's estimators have layers to read"
_PROBE_ROWS = 16
_TOLERANCE = 5e-4


def read_model(model: Any, shapes: Sequence[Shape], options: Options) -> Feed:
    """Read a path, module, state dict or estimator where there is no data, on two made-up rows.

    `shapes` are those that one example might have, for a model that does not record its own.
    The rows hold whole numbers only if the model takes no others.
    """
    source = open_model(model, options, shapes)
    found: list[tuple[Feed, Any]] = []

    def attempt(shape: Shape) -> None:
        errors: list[Exception] = []
        for rows in (np.full((2, *shape), 0.5, np.float32), np.ones((2, *shape), np.int64)):
            examples = in_shape(read_pair(rows, None, "the example"), shape)
            for convert in source.conversions(rows):
                with trying(errors):
                    feed = Feed(source, examples.sample, examples, convert)
                    return found.append((feed, source.call(feed.example())))
        raise errors[0]

    with source.running():
        fitting_shape(source.name, [source.input_shape] if source.input_shape else shapes, attempt)
    feed, returned = found[0]
    wanted = None if source.picks_output else options.get("output")
    with reraise(f"{source.name} gives no scores"):
        return replace(feed, output=find_output(returned, 2, wanted))


@torch.no_grad()
def captured(feed: Feed) -> Network:
    """The model's graph in float64, not yet checked. Raises `NoRuleError` where there is none."""
    with feed.model.running():
        network = _capture(feed)
    for layer in network.layers:
        if not all(x.isfinite().all() for x in (layer.weight, layer.bias) if x is not None):
            raise InputError(
                f"{feed.model.name}: layer {layer.name} holds NaN or infinite weights."
            )
    # A float64 module's own parameters would otherwise stand in the graph, gradients and all.
    return network.with_layers([layer.detached().to("cpu", None) for layer in network.layers])


def _capture(feed: Feed) -> Network:
    model: Any = feed.model
    if isinstance(model.source, DenseChain):
        return _dense_chain(model.source)
    if isinstance(model, Estimator):
        from genbound._network.sklearn_reader import capture

        return capture(model, feed.input_shape or feed.sample.natural_shape)
    if hasattr(model, "proto"):
        from genbound._network.onnx_reader import capture_onnx

        return capture_onnx(model, feed.input_shape, feed.example())
    if not isinstance(model.source, nn.Module):  # A Keras model on torch is a module too.
        raise NoRuleError(_NO_LAYERS)
    batch = model.batch if isinstance(model, TorchModule) else 0
    rows = given.args[0] if isinstance(given := feed.example(), Arguments) else None
    return trace(model.source, feed.input_shape, batch, rows, feed.output)(torch.float64)


def _dense_chain(chain: DenseChain) -> Network:
    """The graph of bare dense weights, which needs no tracing."""
    layers: list[Any] = list(chain.layers)
    builder, shape = Builder(), (layers[0].in_features,)
    x = builder.input(shape)
    for index, (name, layer) in enumerate(zip(chain.names, layers, strict=True)):
        with builder.reading(name):
            x = builder.dense(builder.apply(RELU, x) if index else x, layer.weight, layer.bias)
    return assemble(x, shape)


@torch.no_grad()
def checked_network(feed: Feed, x: Tensor) -> Network:
    """The model's graph, if it gives the model's outputs on the rows `x`. Else `NoRuleError`."""
    network, rows = captured(feed), x.detach().cpu().numpy()
    with reraise(f"{feed.model.name} failed on the data"):
        theirs = torch.tensor(feed.scores(rows)).double()
    try:
        logits = network(x.double())
    except RuntimeError as error:
        raise NoRuleError(f"the graph read from it does not run: {summary(error)}") from error
    ours = network.ending.function(logits).reshape(len(x), -1) if network.ending else logits
    relative = max(_TOLERANCE, 64 * feed.model.epsilon(rows))
    allowed = relative * torch.maximum(logits.abs().max(), theirs.abs().max() / 256)
    # A large scale would excuse any difference between probabilities, which cannot pass 1.
    allowed = torch.minimum(allowed, 64 * relative * theirs.abs().max())
    if ours.shape != theirs.shape or not bool(((ours - theirs).abs() <= allowed).all()):
        raise NoRuleError("the graph read from the model does not give the model's own outputs")
    return network


def read_network(predictor: Predictor, samples: Sequence[Sample]) -> Network:
    """The model's graph, checked against the model on the first rows. Else `NoRuleError`."""
    feed, model = predictor.first_feed, predictor.model
    if predictor.cut is not None and predictor.threshold is None:
        raise NoRuleError("there is a rule for a threshold only on a model with one numeric output")
    if feed.examples is None and isinstance(model, TorchModule):
        tables = [name for name, x in model.source.named_modules() if isinstance(x, nn.Embedding)]
        if tables:
            raise no_rule([(name, "embedding") for name in tables])
        raise NoRuleError("the model takes text or several inputs, not one array of numbers")
    if feed.examples is None:
        if not isinstance(model, Estimator):
            raise NoRuleError(_NO_LAYERS)
        captured(feed)  # A step without a rule is a better reason than the text that it reads.
    return at_threshold(checked_network(feed, first_rows(predictor, samples)), predictor.threshold)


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
