"""Whether a stored ONNX file is the predictor that a certificate's bound is about."""

import math
from typing import Literal

import numpy as np
import onnx
import torch

from genbound._base.errors import blame
from genbound._certify.evidence import ForgedError
from genbound._certify.modules import open_onnx
from genbound._certify.streams import normal, stream
from genbound._certify.task import Task

_ROWS = 256


def compare_predictors(task: Task, name: str, own: bytes) -> Literal["same", "rounded", "respelt"]:
    """How the stored file `name` stands to the one rebuilt here. `ForgedError` if it is another.

    Another processor can round the weights differently, and another exporter can respell the graph.
    """
    with blame(f"{name} is not an ONNX model"):
        models = [onnx.load_model_from_string(content) for content in (task.files[name], own)]
    if models[0].metadata_props != models[1].metadata_props:
        raise ForgedError(f"{name} names other classes, columns or preprocessing than it should.")
    stated, rebuilt = ({x.name: x for x in model.graph.initializer} for model in models)
    same_nodes = _outline(models[0]) == _outline(models[1]) and stated.keys() == rebuilt.keys()
    if same_nodes and stated == rebuilt:
        return "same"
    if same_nodes:
        for key in stated:
            _check_close(name, stated[key], rebuilt[key])
    _check_answers(task, name, own)
    return "rounded" if same_nodes else "respelt"


def _outline(model: onnx.ModelProto) -> tuple[object, ...]:
    graph = model.graph
    parts = graph.node, graph.input, graph.output, graph.sparse_initializer
    return (*parts, model.functions, model.opset_import)


def _check_close(name: str, stated: onnx.TensorProto, rebuilt: onnx.TensorProto) -> None:
    key = stated.name
    if stated.data_location == onnx.TensorProto.EXTERNAL:
        raise ForgedError(f"{name} keeps {key} in a side file, which the certificate lacks.")
    with blame(f"{key} in {name} is damaged"):
        a, b = (onnx.numpy_helper.to_array(x).astype(np.float64) for x in (stated, rebuilt))
    sizes = np.abs(b[np.isfinite(b)])
    # The lesser of two middle values, so that one huge entry excuses nothing in the others.
    usual = np.quantile(sizes, 0.5, method="lower") if sizes.size else 0
    alike = (stated.data_type, a.shape) == (rebuilt.data_type, b.shape)
    if not alike or not np.allclose(a, b, rtol=1e-4, atol=1e-3 * usual):
        raise ForgedError(f"{name} is not the certified predictor: its weight {key} differs.")


def _check_answers(task: Task, name: str, own: bytes) -> None:
    models = [open_onnx(name, x, task.recipe.input_shape) for x in (task.files[name], own)]
    rng, shape = stream(task.recipe.seed, "verify", task.files[name]), models[1].input_shape
    for row in task.stored.x[rng.permutation(len(task.stored.x))[:_ROWS]].flatten(1):
        noise = normal(rng, (math.prod(shape) - len(row),), torch.device("cpu"))
        with blame(f"{name} does not run"):
            x = torch.cat([row, noise]).reshape(1, *shape)
            a, b = (model.run(x) if model.run else torch.empty(0) for model in models)
        if a.shape != b.shape or not torch.allclose(a, b, rtol=0, atol=2e-3 * float(b.abs().max())):
            raise ForgedError(f"{name} is not the certified predictor: it answers differently.")
