"""The layers of any module, against the unrolled matrices of the module's own parts."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import genbound
from genbound._base.errors import InputError
from genbound._network.found_layers import find_layers


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(11, 4), nn.Linear(10, 2)
        self.lstm = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.head(self.lstm(self.words(x))[0][:, -1])


def architecture(name):
    """A small random copy, and the shape of its input."""
    if name == "LSTM":
        return Recurrent(), (6,)
    transformers = pytest.importorskip("transformers")
    blocks = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    blocks["intermediate_size"] = 12
    stages = {"kernel_sizes": [3, 5], "strides": [1, 2], "expand_ratios": [1, 2]}
    stages |= {"in_channels": [32, 16], "out_channels": [16, 24], "num_block_repeats": [1, 1]}
    stages["depth_coefficient"] = 1.0
    options, shape = {
        "ViT": (blocks | {"image_size": 8, "patch_size": 4}, (3, 8, 8)),
        "Bert": (blocks | {"vocab_size": 20, "max_position_embeddings": 9}, (6,)),
        "ConvNext": ({"num_stages": 2, "hidden_sizes": [4, 6], "depths": [1, 1]}, (3, 16, 16)),
        "EfficientNet": (stages | {"width_coefficient": 0.0125, "hidden_dim": 16}, (3, 8, 8)),
    }[name]
    task = "Sequence" if name == "Bert" else "Image"
    config = getattr(transformers, f"{name}Config")(**options)
    return getattr(transformers, f"{name}For{task}Classification")(config), shape


ARCHITECTURES = ("ViT", "Bert", "ConvNext", "EfficientNet", "LSTM")


def true_norms(model, shape):
    """By name, the norm of each matrix, and of each convolution's Jacobian on its real input."""
    model, inputs = copy.deepcopy(model).double().eval(), {}
    norms = {
        name.removesuffix(".weight"): torch.linalg.matrix_norm(weight.detach(), 2).item()
        for name, weight in model.named_parameters()
        if weight.ndim == 2
    }
    padded, last = {}, [None, None]

    def note(part, args, output):
        if isinstance(part, nn.ZeroPad2d):
            last[:] = output, (part, args[0])
        elif args[0] is last[0]:
            padded[part], inputs[part] = last[1]
        else:
            inputs[part] = args[0]

    convolutions = nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d | nn.ConvTranspose2d
    watched = [x for x in model.modules() if isinstance(x, convolutions | nn.ZeroPad2d)]
    hooks = [part.register_forward_hook(note) for part in watched]
    tokens = any(isinstance(part, nn.Embedding) for part in model.modules())
    model(torch.ones(1, *shape, dtype=torch.long if tokens else torch.float64))
    for hook in hooks:
        hook.remove()
    for name, part in model.named_modules():
        if part in inputs:
            x, whole = inputs[part], nn.Sequential(padded.get(part, nn.Identity()), part)
            with torch.no_grad():
                basis = torch.eye(x.numel(), dtype=x.dtype).view(-1, *x.shape[1:])
                matrix = (whole(basis) - whole(0 * x)).flatten(1)
            matrix = matrix if len(matrix) < matrix.shape[1] else matrix.T
            norms[name] = torch.linalg.eigvalsh(matrix @ matrix.T)[-1].sqrt().item()
    return norms


def assert_true_norms(model, shape):
    found, truth = find_layers(model, shape), true_norms(model, shape)
    with torch.no_grad():
        norms = {layer.name: layer.norm() for layer in found.layers(model, torch.float64)}
    assert norms.keys() == truth.keys()
    for name, (lower, upper) in norms.items():
        assert lower * (1 - 1e-9) <= truth[name] <= upper * (1 + 1e-9) <= 1.1 * truth[name], name
    return found


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_layer_has_its_true_norm_and_every_other_parameter_is_named(name):
    model, shape = architecture(name)
    found = assert_true_norms(model, shape)
    rest = sum(model.get_parameter(other).numel() for other in found.others)
    counted = sum(layer.shape().parameters for layer in found.layers(model))
    assert counted + rest == sum(parameter.numel() for parameter in model.parameters())


def test_padding_modes_transposed_convolutions_and_attention():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2, dilation=(1, 2)),
        nn.Flatten(2),
        nn.Conv1d(6, 3, 4, stride=5),
        nn.ConvTranspose1d(3, 2, 3, 2),
        nn.AdaptiveAvgPool1d(4),
        nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
    )
    assert_true_norms(model, (2, 4, 3))


class Computed(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.gains = nn.Parameter(torch.randn(3, 4)), nn.Parameter(torch.randn(4))
        self.pruned = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
        self.normed = parametrizations.weight_norm(nn.Linear(4, 4))
        self.cell, self.unused = nn.GRUCell(4, 2), nn.Linear(2, 2, bias=False)

    def forward(self, x):
        x = self.normed(self.pruned(x @ (self.left * self.gains)))
        return functional.linear(self.cell(x, self.cell(x)), self.cell.weight_hh.chunk(3)[1])


def test_computed_weights_stay_live_in_a_copy_of_the_module():
    model = Computed()
    found = find_layers(model, torch.ones(5, 3))
    assert found.others == ("unused.weight",)
    assert all(part.training for part in model.modules())
    found, twin = pickle.loads(pickle.dumps(found)), Computed()
    for _ in range(2):
        layers = found.layers(twin)
        sum(layer.weight.square().sum() for layer in layers).backward()
    names = ["left", "pruned", "normed", "cell.weight_ih", "cell.weight_hh", "cell.weight_hh#2"]
    assert [layer.name for layer in layers] == names
    assert torch.equal(layers[0].weight, (twin.left * twin.gains).T)
    assert torch.equal(layers[-1].weight, twin.cell.weight_hh[2:4])
    assert twin.pruned.weight_orig.grad is not None and model.left.grad is None


def test_a_view_of_a_weight_that_is_then_overwritten_is_no_layer():
    class Overwriting(nn.Linear):
        def forward(self, x):
            weight = self.weight.clone()
            view = weight.t()
            weight.mul_(100)
            return x @ view

    found = find_layers(Overwriting(3, 2, bias=False), (3,))
    assert not found.sources and found.others == ("weight",)


def test_an_example_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="does not run on the example"):
        find_layers(nn.Linear(3, 2), (4,))


@pytest.mark.parametrize(("name", "operation"), [("LSTM", "lstm"), ("Bert", "embedding")])
def test_norms_and_analyze_give_the_layers_and_name_the_operation(name, operation):
    model, shape = architecture(name)
    norms = genbound.operator_norms(model, shape)
    uppers = {layer.name: layer.norm_upper for layer in norms.layers}
    assert uppers == pytest.approx(true_norms(model, shape), rel=1e-6)
    assert norms.lipschitz_upper is None and norms.lipschitz_lower is None
    assert operation in {x.code: x.message for x in norms.warnings}["no-lipschitz-bound"]
    report = genbound.analyze(model, holdout=(torch.randint(9, (20, 6)), torch.arange(20) % 2))
    assert [replace(layer, singular_values=()) for layer in report.layers] == list(norms.layers)
    assert report.other_parameters == norms.other_parameters
    assert ("LayerNorm" in str(norms)) == (name == "Bert")


@pytest.mark.filterwarnings("ignore")
def test_weights_that_are_no_parameters_of_the_module_are_named():
    class Hiding(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.packed = nn.Linear(3, 4), nn.Linear(4, 4)
            self.listed = [nn.Linear(4, 2, bias=False)]
            self.register_buffer("mixer", torch.rand(4, 4))

        def forward(self, x):
            return self.listed[0](torch.einsum("bi,ij->bj", self.packed(self.first(x)), self.mixer))

    found = find_layers(torch.ao.quantization.quantize_dynamic(Hiding(), {"packed"}), (3,))
    assert [site.name for site in found.sources] == ["first"]
    assert found.others == ("mixer", "packed._packed_params", "an unregistered 2 × 4 weight")
