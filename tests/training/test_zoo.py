import pytest
import torch
from torch import nn

from genbound import InputError
from genbound._models.torch import zoo


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def same(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize(
    ("arch", "bias", "parameters"),
    [("linear", True, 12 * 3 + 3), ("mlp:5, 4", True, 65 + 24 + 15), ("mlp:5", False, 60 + 15)],
)
def test_widths_give_the_expected_parameters(arch, bias, parameters):
    assert count(zoo.build(arch, (3, 2, 2), 3, bias=bias)) == parameters


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 40, 17), (8, 8), (2, 1, 1), (3, 224, 224)])
def test_cnn_fits_any_image(shape):
    model = zoo.build("cnn:4,4", shape, 5).eval()
    assert model(torch.zeros(2, *shape)).shape == (2, 5)
    assert count(model) < 100_000


def test_the_seed_alone_sets_the_weights():
    state = torch.get_rng_state()
    first = zoo.build("cnn", (1, 8, 8), 2, seed=3)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(99)
    assert same(first, zoo.build("cnn", (1, 8, 8), 2, seed=3))
    assert not same(first, zoo.build("cnn", (1, 8, 8), 2, seed=4))


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        ("mpl", "Did you mean 'mlp'"),
        ("mlp:", "positive whole"),
        ("mlp:0", "positive whole"),
        ("mlp:3.5", "positive whole"),
        ("linear:4", "positive whole"),
        ("net.py", "net.py:factory"),
        ("absent.py:build", "no such file"),
        ("cnn", "needs images"),
    ],
)
def test_a_bad_arch_is_explained(arch, message):
    with pytest.raises(InputError, match=message):
        zoo.build(arch, (4,), 2)


def test_a_factory_is_called_and_its_faults_are_named(tmp_path):
    file = tmp_path / "my net.py"
    file.write_text(
        "from torch import nn\n"
        "def good(): return nn.Linear(4, 2)\n"
        "def number(): return 3\n"
        "def broken(): raise RuntimeError('no luck')\n"
    )
    assert same(zoo.build(f"{file}:good", (4,), 2), zoo.build(f"{file}:good", (4,), 2))
    for name, message in [("number", "not an nn"), ("broken", "no luck"), ("x", "Unknown")]:
        with pytest.raises(InputError, match=message):
            zoo.build(f"{file}:{name}", (4,), 2)


def test_reinitializing_forgets_all_that_was_learned():
    def learned(value):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.MultiheadAttention(4, 1))
        model.gain = nn.Parameter(torch.zeros(4))
        for tensor in model.state_dict().values():
            tensor.fill_(value)
        return model

    model = learned(3)
    assert same(zoo.reinitialize(model, 1), zoo.reinitialize(learned(7), 1))
    assert not same(zoo.reinitialize(model, 1), zoo.reinitialize(model, 2))
    assert same(model, learned(3))
    model[0].register_buffer("mean", torch.ones(4))
    assert zoo.kept_buffers(model) == ("0.mean",)


@pytest.mark.parametrize(
    "widths", ["99999999", "99999,99999", "1," * 1000 + "1", "9" * 5000], ids=len
)
def test_a_network_too_large_is_refused_before_it_is_built(widths):
    with pytest.raises(InputError, match="The limit"):
        zoo.build(f"mlp:{widths}", (4,), 2)
