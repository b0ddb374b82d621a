import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from genbound._data.examples import Preprocessing
from genbound._network.onnx_writer import PREPROCESSED, to_onnx
from tests.training.tasks import conv_bn


@pytest.mark.parametrize("mean_shape", [(2, 1, 1), (2, 5, 5)])
def test_the_file_takes_stored_data_and_agrees_with_the_module(mean_shape, capfd):
    module, x, mean = conv_bn().train(), 255 * torch.rand(7, 2, 5, 5), torch.rand(mean_shape)
    declared = Preprocessing.parse(1 / 255, mean.numpy(), 0.25)
    content = to_onnx(module, (2, 5, 5), preprocessing=declared, classes=["a", "é", "c"])
    assert module.training
    assert capfd.readouterr() == ("", "")

    (logits,) = onnxruntime.InferenceSession(content).run(None, {"input": x.numpy()})
    expected = module.eval()((x / 255 - mean) / 0.25).detach()
    np.testing.assert_allclose(logits, expected, atol=1e-4)

    model = onnx.load_from_string(content)
    onnx.checker.check_model(model, full_check=True)
    nodes = {node.op_type: node for node in model.graph.node}
    assert [node.op_type for node in model.graph.node[:3]] == ["Mul", "Sub", "Div"]
    assert nodes["Div"].output == [PREPROCESSED]
    assert nodes["Conv"].input[1:] == ["0.weight"]
    assert nodes["BatchNormalization"].input[1] == "1.weight"
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["genbound.classes"] == ["a", "é", "c"]
    assert metadata["genbound.preprocessing"]["std"] == [0.25]


def test_the_bytes_depend_on_the_model_alone():
    module = nn.Linear(3, 2)
    content = to_onnx(module, (3,), preprocessing=Preprocessing())
    assert content == to_onnx(module, (3,))
    assert b".py" not in content
    assert PREPROCESSED.encode() not in content
