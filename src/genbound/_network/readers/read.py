"""From a model to the reader of its graph."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from genbound._base.errors import InputError
from genbound._base.options import Options
from genbound._data.rows import Sample
from genbound._models.kinds.estimator import Estimator
from genbound._models.kinds.module import TorchModule
from genbound._models.model import UserModel
from genbound._models.opening import open_model
from genbound._models.predictor import Predictor
from genbound._models.torch.weights import DenseChain
from genbound._network.affine import Affine
from genbound._network.builder import Builder
from genbound._network.network import Network, assemble, no_rule
from genbound._network.ops import RELU, NoRuleError, Reshape, Shape
from genbound._network.readers.model import (
    Capture,
    ReadModel,
    captured,
    checked_network,
    without_data,
)
from genbound._network.readers.torch_reader import module_reader

__all__ = ["ReadModel", "captured", "checked_network"]
NEEDS_NUMBERS = "the data holds text or missing values, and a graph needs finite numbers"
_PROBE_ROWS = 16


def read_model(source: Any, shapes: Sequence[Shape], options: Options) -> ReadModel:
    """Read a path, module, state dict or estimator where there is no data to try it on.

    `shapes` are those that one example might have, for a model that does not record its own.
    """
    opened = open_model(source, options, shapes)
    return without_data(opened, shapes, _reader(opened), options.get("output"))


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
        return module_reader(model.source, model.batch)
    if isinstance(model, Estimator):
        from genbound._network.readers.sklearn_reader import capture

        return lambda argument, output, shape: capture(model, shape)
    if hasattr(model, "proto"):
        from genbound._network.readers.onnx_reader import onnx_reader

        return onnx_reader(model)  # type: ignore[arg-type]
    if isinstance(model.source, nn.Module):  # Keras on torch.
        return module_reader(model.source)
    return _no_layers


def _no_layers(*_: object) -> NoReturn:
    raise NoRuleError("only modules, ONNX files and scikit-learn's estimators have layers to read")
