"""Every rule against the module itself, against onnxruntime and against brute force."""

import math
import warnings

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import genbound
from genbound._network import ops
from genbound._network.builder import Builder
from genbound._network.ops import Affine, Conv
from genbound._network.read import checked_network, read_model
from genbound._network.torch_reader import trace
from tests.models.examples import (
    EXAMPLES,
    ONE_LIPSCHITZ,
    TORCH_ONLY,
    Net,
    after_conv,
    finished,
    norm,
)


def network_of(source, shape):
    return checked_network(read_model(source, [shape], {}), 3 * torch.randn(5, *shape))


def jacobian(function, x):
    return torch.autograd.functional.jacobian(function, x, vectorize=True).reshape(-1, x.numel())


def unrolled(layer):
    zero = torch.zeros(1, *layer.input_shape, dtype=torch.float64)
    return jacobian(layer.linear, zero), layer(zero).flatten()


class SideBySide(nn.ModuleList):
    def forward(self, inputs):
        return [module(x) for module, x in zip(self, inputs, strict=True)]


@pytest.fixture(scope="module", params=[False, True], ids=["torchscript", "dynamo"])
def exported(request, tmp_path_factory):
    """Each example's module, shape and ONNX file. An export is slow to start, so they share one."""
    torch.manual_seed(0)
    modules, shapes = zip(*(make() for make in EXAMPLES.values()), strict=True)
    folder = tmp_path_factory.mktemp("exported")
    inputs, outputs = ([f"{end} of {name}" for name in EXAMPLES] for end in ("input", "output"))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            SideBySide(modules).eval(),
            ([torch.zeros(1, *shape) for shape in shapes],),
            folder / "all.onnx",
            input_names=inputs,
            output_names=outputs,
            dynamo=request.param,
            verbose=False,
        )
    whole = onnx.utils.Extractor(onnx.load(folder / "all.onnx"))
    paths = [folder / f"{name}.onnx" for name in EXAMPLES]
    for path, first, last in zip(paths, inputs, outputs, strict=True):
        onnx.save(whole.extract_model([first], [last]), path)
    return dict(zip(EXAMPLES, zip(modules, shapes, paths, strict=True), strict=True))


@pytest.mark.parametrize("name", EXAMPLES | TORCH_ONLY)
def test_a_module_is_reproduced_and_each_step_bounded(name):
    module, shape = (EXAMPLES | TORCH_ONLY)[name]()
    network = network_of(module.double(), shape)
    x = torch.randn(6, *shape, dtype=torch.float64)
    assert torch.allclose(network(x), module(x), rtol=1e-9, atol=1e-9)
    for node, step in zip(network.nodes, network.graph().steps, strict=True):
        if step.kind == "fixed":
            z = torch.randn(1, *node.inputs[0].shape, dtype=torch.float64)
            assert torch.linalg.matrix_norm(jacobian(node.op, z), 2) <= step.lipschitz + 1e-14
            assert node.op(0 * z).norm() <= step.offset
        if isinstance(node.op, Affine):
            check_layer(node.op)


@pytest.mark.parametrize("name", EXAMPLES)
def test_onnx_gives_the_same_network(name, exported):
    module, shape, path = exported[name]
    network = network_of(path, shape)
    x = torch.randn(6, *shape)
    assert torch.allclose(network(x.double()).float(), module(x), rtol=1e-4, atol=1e-4)
    assert len(network.stages) == len(network_of(module, shape).stages)


def check_layer(layer):
    matrix, bias = unrolled(layer)
    shape, norm, close = layer.shape(), layer.norm(), 1 + 1e-12
    assert (shape.outputs, shape.inputs) == matrix.shape
    exact = float(torch.linalg.matrix_norm(matrix, 2))
    assert norm.lower <= exact * close and exact <= norm.upper * close
    joined = torch.cat([matrix, bias[:, None]], 1)
    corner = torch.eye(shape.inputs + 1, dtype=torch.float64)[-1:]
    for last, whole in ((True, joined), (False, torch.cat([joined, corner]))):
        assert (
            torch.linalg.matrix_norm(whole, 2)
            <= layer.augmented_norm(norm.upper, last=last) * close
        )
    assert float(layer.bias_norm()) == pytest.approx(float(bias.norm()))
    rows, frobenius = float(joined.norm(dim=1).sum()), float(matrix.norm())
    if isinstance(layer, Conv) and layer.geometry.padding_mode != "zeros":
        assert rows <= layer.row_norms() * close and frobenius <= layer.frobenius() * close
    else:
        assert (float(layer.row_norms()), float(layer.frobenius())) == pytest.approx(
            (rows, frobenius)
        )


@given(st.data(), st.sampled_from(["constant", "circular", "reflect", "replicate"]))
def test_a_convolutions_counts(data, mode):
    def pair(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(2)]

    builder = Builder()
    groups = data.draw(st.integers(1, 2))
    weight = torch.randn(2, 2 // groups, *pair(1, 3), dtype=torch.float64)
    x = builder.apply(ops.pad(pair(0, 3) + pair(0, 3), mode), builder.input((2, *pair(5, 6))))
    layer = builder.conv(x, weight, torch.randn(2), pair(1, 3), 0, pair(1, 2), groups).op
    check_layer(layer)
    ones = Conv(**vars(layer) | {"weight": torch.ones_like(weight)})
    assert layer.shape().overlap == unrolled(ones)[0].sum(0).max() * groups / 2


@pytest.mark.parametrize(
    "activation",
    [
        *ops.ACTIVATIONS.values(),
        *ops.GELU.values(),
        ops.elu(-3, 2, 0.5),
        ops.softplus(4),
        ops.hard_sigmoid(0.2, 0.5),
    ],
)
def test_activation_constants_are_safe_and_close(activation):
    x = torch.linspace(-30, 30, 600_001, dtype=torch.float64)
    steepest = float((activation(x).diff() / x.diff()).abs().max())
    assert steepest - 1e-9 <= activation.lipschitz <= 1.002 * steepest


BLOCKS = [
    lambda: nn.Conv2d(4, 4, 3, padding=1, groups=2, padding_mode="replicate"),
    lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    lambda: norm(nn.BatchNorm2d, 4),
    lambda: nn.Linear(8, 8),
    lambda: nn.ConvTranspose2d(4, 4, 3, padding=1, groups=2),
    lambda: nn.Sequential(nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.AvgPool2d(2)),
    lambda: nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 8)),
    lambda: Net(ONE_LIPSCHITZ["MaxMin"]),
    lambda: Net(ONE_LIPSCHITZ["GroupSort"]),
    nn.GELU,
    nn.ReLU,
    nn.Identity,
]
JOINS = [
    lambda m, x: m.b(m.a(x)),
    lambda m, x: m.a(x) + m.b(x),
    lambda m, x: torch.maximum(m.a(x), m.b(x)),
    lambda m, x: torch.minimum(m.a(x), -2 * x),
    lambda m, x: m.a(x) - m.a(m.b(x)),
    lambda m, x: torch.cat([m.a(x)[:, :2], m.b(x)[:, 1:3]], 1),
]
GRAPHS = st.recursive(
    st.sampled_from(BLOCKS),
    lambda inner: st.builds(
        lambda join, a, b: lambda: Net(join, a=a(), b=b()), st.sampled_from(JOINS), inner, inner
    ),
    max_leaves=5,
)


@settings(max_examples=25)
@given(GRAPHS)
def test_no_jacobian_exceeds_the_lipschitz_bound(make):
    module, shape = after_conv(make())
    bound = genbound.operator_norms(module.double(), shape).lipschitz_upper
    for scale in (0.1, 1, 10):
        x = scale * torch.randn(1, *shape, dtype=torch.float64)
        assert torch.linalg.matrix_norm(jacobian(module, x), 2) <= bound


def test_max_pool_of_window_3_and_stride_2_counts_twice():
    pooled = network_of(*after_conv(nn.MaxPool2d(3, 2))).graph()
    assert math.prod(step.lipschitz for step in pooled.steps) == 2
    assert sum(step.sign_tests for step in pooled.steps) == 4 * 3 * 3 * 36


def test_batch_norm_is_folded_only_where_that_is_exact():
    layers = network_of(*EXAMPLES["batch norms"]()).layers
    assert [(x.name, x.kind) for x in layers] == [
        ("0", "diagonal"),  # Its shift does not pass through the zero padding after it.
        ("1", "conv"),
        ("5", "conv"),
        ("10", "dense"),
    ]


def test_a_tiny_variance_is_counted():
    batch_norm = nn.BatchNorm2d(4, eps=1e-12)
    module, shape = after_conv(nn.ReLU(), batch_norm, nn.ReLU())
    before = genbound.operator_norms(module, shape).lipschitz_upper
    batch_norm.running_var[1], batch_norm.weight.data[1] = 1e-8, -2
    assert genbound.operator_norms(module, shape).lipschitz_upper == pytest.approx(
        2e4 * before, 1e-3
    )


def test_a_faint_residual_branch_barely_moves_the_bound():
    module, shape = finished((5,), nn.Linear(5, 5))
    block = Net(lambda m, x: x + 1e-4 * m.b(m.a(x).relu()), a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    before, after = (
        genbound.operator_norms(x, shape) for x in (module, nn.Sequential(module, block))
    )
    assert 1 < after.lipschitz_upper / before.lipschitz_upper < 1.001


def test_a_shared_layer_counts_once_for_each_use():
    assert [x.name for x in network_of(*EXAMPLES["shared"]()).layers] == [
        "0",
        "1.fc",
        "1.fc#2",
        "3",
    ]


def test_a_trace_follows_the_live_weights():
    module, shape = EXAMPLES["batch norms"]()
    build, x = trace(module, shape), torch.randn(2, *shape)
    build()
    module[2].running_var.mul_(4)
    module[5].weight.data.neg_()
    assert torch.allclose(build()(x), module(x), atol=1e-5)
    build().layers[1].frobenius().backward()
    assert module[1].weight.grad.any() and module[2].weight.grad.any()
