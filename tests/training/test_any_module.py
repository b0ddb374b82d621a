"""The penalty and the projection on models with no graph, and as models are copied and pruned."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from genbound import InputError, SpectralPenalty, SpectralProjection
from tests.models.test_found_layers import ARCHITECTURES, architecture, true_norms
from tests.training.tasks import MergingAdapter, unchanged


def settled(penalty):
    return [penalty() for _ in range(40)][-1]


def norm_sum(model):
    weights = [part.weight for part in model.modules() if isinstance(part, nn.Linear)]
    return sum(torch.linalg.matrix_norm(weight.detach(), 2).item() for weight in weights)


@pytest.fixture(params=[nn.ReLU, lambda: nn.LayerNorm(4)], ids=["graph", "no graph"])
def model(request):
    return nn.Sequential(nn.Linear(5, 4), request.param(), nn.Linear(4, 3))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_five_architectures(name):
    model, shape = architecture(name)
    truth = true_norms(model, shape)
    with unchanged(model):
        value = settled(SpectralPenalty(model, shape))
    assert 0.98 * sum(truth.values()) <= value <= 1.0001 * sum(truth.values())
    value.backward()
    assert sum(x.grad is not None for x in model.parameters()) == len(truth)

    if name == "LSTM":
        with pytest.raises(InputError, match="words: embedding has no known Lipschitz"):
            SpectralPenalty(model, shape, penalty="log-lipschitz")

    limit = sorted(truth.values())[len(truth) // 2] / 2
    SpectralProjection(model, shape, limit=limit)(proven=True)
    for layer, norm in true_norms(model, shape).items():
        assert 0.9 * min(limit, truth[layer]) <= norm <= limit, layer


def test_a_model_with_several_inputs_takes_a_batch():
    model = nn.MultiheadAttention(4, 2, batch_first=True)
    batch = dict.fromkeys(["query", "key", "value"], torch.ones(2, 3, 4))
    exact = norm_sum(model) + torch.linalg.matrix_norm(model.in_proj_weight, 2).item()
    assert settled(SpectralPenalty(model, batch)).item() == pytest.approx(exact, rel=0.01)
    with pytest.raises(InputError, match="Lipschitz"):
        SpectralPenalty(model, batch, penalty="log-lipschitz")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_follows_the_copied_model(model, clone):
    model.penalty = SpectralPenalty(model, (5,))
    model.projection = SpectralProjection(model, (5,), limit=0.1)
    model.penalty()
    with unchanged(model):
        twin = clone(model)
        twin[0].weight.data *= 10
        value = settled(twin.penalty)
        assert value.item() == pytest.approx(norm_sum(twin), rel=0.01)
        value.backward()
        twin.projection()
    assert twin[0].weight.grad is not None and norm_sum(twin) == pytest.approx(0.2, rel=0.01)


def test_pruning_and_making_it_permanent(model):
    penalty, projection = SpectralPenalty(model, (5,)), SpectralProjection(model, (5,), limit=0.1)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(8, 5)

    def narrow():
        for name, parameter in list(model[2].named_parameters()):
            setattr(model[2], name, nn.Parameter(parameter.data[:2]))

    for change in (
        lambda: prune.l1_unstructured(model[0], "weight", 0.5),
        lambda: prune.remove(model[0], "weight"),
        narrow,
    ):
        change()
        for _ in range(2):
            optimizer.zero_grad()
            (penalty() + model(x).square().mean()).backward()
            optimizer.step()
        for parameter in model.parameters():
            parameter.data *= 20
        projection(proven=True)
        model(x)
        assert norm_sum(model) == pytest.approx(0.2, rel=1e-3)
        assert settled(penalty).item() == pytest.approx(0.2, rel=0.02)


@pytest.mark.parametrize("middle", [nn.BatchNorm1d(3), nn.LayerNorm(3)])
def test_the_model_is_left_as_it_was(middle):
    last = parametrizations.spectral_norm(nn.Linear(3, 2))
    model = nn.Sequential(MergingAdapter(), middle, nn.Dropout().eval(), last)
    model(torch.randn(4, 5)).square().sum().backward()
    with unchanged(model):
        value = SpectralPenalty(model, (5,))()
        SpectralProjection(model, (5,), limit=100)()
    assert torch.autograd.grad(value, model[0].up)[0].any()
