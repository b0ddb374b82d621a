"""From a model to the reader of its graph."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import nn

from genbound._models.kinds.estimator import Estimator
from genbound._models.kinds.module import TorchModule
from genbound._models.model import ModelOptions, UserModel
from genbound._models.opening import open_model
from genbound._models.predictor import Predictor
from genbound._models.torch.weights import DenseChain
from genbound._network.network import no_rule
from genbound._network.ops import NoRuleError, Shape
from genbound._network.readers.model import Capture, ReadModel, without_data
from genbound._network.readers.torch_reader import module_reader


def read_model(source: Any, shapes: Sequence[Shape], options: ModelOptions) -> ReadModel:
    """Read a path, module, state dict or estimator where there is no data to try it on.

    `shapes` are those that one example might have, for a model that does not record its own.
    """
    opened = open_model(source, options, shapes)
    return without_data(opened, shapes, _reader(opened))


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


def _reader(model: UserModel) -> Capture:
    if isinstance(model.source, DenseChain):
        return lambda *_: model.source.network()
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
