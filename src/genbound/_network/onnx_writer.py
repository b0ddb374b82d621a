"""The one ONNX writer: a module becomes a file that takes the data as stored."""

import copy
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from genbound._base.errors import reraise
from genbound._base.version import __version__
from genbound._data.examples import Preprocessing
from genbound._models.model import MARK, BackboneRecord
from genbound._network.found_layers import exporting

PREPROCESSED = "genbound_preprocessed"
_SCALED = "genbound_standardized"


def to_onnx(
    module: nn.Module,
    input_shape: Sequence[int],
    *,
    preprocessing: Preprocessing | None = None,
    classes: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    fixed: int = 0,
    backbone: BackboneRecord | None = None,
    regularize: str = "none",
) -> bytes:
    """`module` in eval mode as ONNX, from `input` (float32, any batch size) to `logits`.

    BatchNorm stays unfolded and weights keep their names, so that a model and its initialisation
    give the same graph. Unless it is the identity, `preprocessing` becomes the first three nodes,
    Mul, Sub and Div, which end in the tensor `PREPROCESSED`. Readers take all before that tensor
    as fixed in advance: whatever was fitted to the sample belongs in `module`. If the first `fixed`
    parts of a sequential module are features that no data has touched, the tensor comes after them.
    With a `backbone`, the input is its features, and the file says so.
    """
    model = _export(module, tuple(input_shape), fixed)
    values = {"scale": 1.0, "mean": [0.0], "std": [1.0]} if fixed else None
    if preprocessing is not None and not preprocessing.is_identity:
        values = {key: getattr(preprocessing, key) for key in ("scale", "mean", "std")}
        _prepend(model.graph, values, tuple(input_shape), _SCALED if fixed else PREPROCESSED)
    metadata = {
        "genbound.preprocessing": values,
        MARK: None if backbone is None else asdict(backbone),
        "genbound.regularize": None if regularize == "none" else regularize,
        "genbound.classes": None if classes is None else list(classes),
        "genbound.columns": None if columns is None else list(columns),
    }
    given = {key: json.dumps(value) for key, value in metadata.items() if value is not None}
    onnx.helper.set_model_props(model, given)
    model.producer_name, model.producer_version = "genbound", __version__
    return bytes(model.SerializeToString())


class _Tapped(nn.Module):
    """A sequence that also gives what its first parts computed, so that the tensor gets a name."""

    def __init__(self, module: nn.Module, fixed: int) -> None:
        super().__init__()
        self._fixed = fixed
        for name, part in module.named_children():
            self.add_module(name, part)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values = [x]
        for part in self.children():
            values.append(part(values[-1]))
        return values[-1], values[self._fixed]


def _export(module: nn.Module, input_shape: tuple[int, ...], fixed: int) -> onnx.ModelProto:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    from onnxscript import optimizer

    with reraise("Cannot write the model as ONNX"), exporting():
        exported = copy.deepcopy(_Tapped(module, fixed) if fixed else module)
        program = torch.onnx.export(
            exported.to("cpu", torch.float32).eval(),
            (torch.zeros(2, *input_shape),),
            input_names=["input"],
            output_names=["logits", PREPROCESSED] if fixed else ["logits"],
            dynamic_shapes=({0: "batch"},),
            opset_version=18,
            optimize=False,  # The optimiser folds BatchNorm and merges equal weights.
            verbose=False,
        )
        assert program is not None
        optimizer.fold_constants(program.model)
        weights = module.state_dict()
        for node in program.model.graph:
            if node.op_type == "Conv" and len(node.inputs) == 3:
                bias = node.inputs[2]
                made_up = bias and bias.name not in weights and bias.const_value
                if made_up and not made_up.numpy().any():  # The exporter's stand-in for no bias.
                    node.replace_input_with(2, None)
        optimizer.remove_unused_nodes(program.model)
        ClearMetadataAndDocStringPass()(program.model)  # Stack traces, with this machine's paths.
        model: onnx.ModelProto = program.model_proto
    graph = model.graph
    if fixed:
        graph.value_info.append(graph.output.pop())
    for value in (*graph.input, *graph.output, *graph.value_info):
        del value.metadata_props[:]
    return model


def _prepend(
    graph: onnx.GraphProto, values: dict[str, Any], input_shape: tuple[int, ...], last: str
) -> None:
    source = graph.input[0].name
    for node in graph.node:
        node.input[:] = [last if name == source else name for name in node.input]
    stages = (
        ("Mul", "scale", "genbound_scaled"),
        ("Sub", "mean", "genbound_centred"),
        ("Div", "std", last),
    )
    for index, (operation, key, output) in enumerate(stages):
        constant = np.asarray(values[key], np.float32).squeeze()
        if constant.size == math.prod(input_shape):
            constant = constant.reshape(input_shape)
        elif constant.ndim and constant.size == input_shape[0]:  # One for each leading channel.
            constant = constant.reshape(-1, *[1] * (len(input_shape) - 1))
        name = f"genbound_{key}"
        graph.initializer.append(onnx.numpy_helper.from_array(constant, name))
        graph.node.insert(index, onnx.helper.make_node(operation, [source, name], [output], output))
        source = output
