"""Measures and the tracker on modules with no graph, against the modules' own numbers."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, prune

import genbound
from tests.models.test_found_layers import ARCHITECTURES, architecture, true_norms
from tests.training.tasks import MergingAdapter, unchanged

NEED_A_GRAPH = {"log_lipschitz", "log_spectral_complexity", "effective_depth", "path_norm"}
NEED_A_GRAPH |= {"path_norm_over_margin"}


def scores_of(model, x):
    with torch.no_grad():
        output = copy.deepcopy(model).eval()(x)
    return getattr(output, "logits", output)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_five_architectures(name):
    init, shape = architecture(name)
    model = copy.deepcopy(init)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    x = torch.randint(11, (24, *shape)) if len(shape) == 1 else torch.randn(24, *shape)
    top = scores_of(model, x).topk(2)
    classes = range(scores_of(model, x).shape[1])
    y, margins = top.indices[:, 0], (-top.values.diff()[:, 0]).numpy()
    norms, w = true_norms(model, shape), parameters_to_vector(model.parameters()).detach()

    with unchanged(model):
        result = genbound.measures(model, (x, y), init=init, draws=1, radius=50, classes=classes)
        tracked = genbound.Tracker(model, (x, y), init=init, classes=classes)()
    found = result.measures
    assert result.train.errors == 0 and found["params"] == len(w)
    start = parameters_to_vector(init.parameters()).detach()
    assert found["l2_dist"] == pytest.approx((w - start).norm().item(), rel=1e-5)
    assert found["inverse_margin"] == pytest.approx(sorted(margins)[2] ** -2, rel=1e-3)
    product = 2 * sum(map(math.log, norms.values()))
    assert product - 1e-6 <= found["log_prod_of_spec"] <= product + 0.5
    assert found["pacbayes_flatness"] > 0 and found["sharpness"] > 0
    may_be_null = {"alpha", "alpha_weighted", *(x for x in found if x.startswith("pacbayes_mag"))}
    assert set(result.not_applicable) - may_be_null == NEED_A_GRAPH
    assert "Lipschitz" in result.not_applicable["log_lipschitz"]

    assert tracked.pop("train_error") == 0
    for level in (10, 50, 90):
        assert tracked.pop(f"margin/p{level}") == pytest.approx(np.percentile(margins, level), 1e-3)
    assert tracked == pytest.approx({f"norm/{key}": norm for key, norm in norms.items()}, rel=0.1)


class Branching(nn.Sequential):
    """The same function, with a step that cannot be traced."""

    def forward(self, x):
        return super().forward(x) if x.sum() < math.inf else x


def test_a_network_measures_the_same_with_its_graph_and_without():
    layers = nn.Linear(6, 30), nn.ReLU(), nn.Linear(30, 3)
    starts = nn.Linear(6, 30), nn.ReLU(), nn.Linear(30, 3)
    x = torch.randn(300, 6)
    data = x, scores_of(nn.Sequential(*layers), x).argmax(1)

    def slope(model, x, y):
        return torch.autograd.grad(model(x.requires_grad_())[:, 0].sum(), x)[0].norm() + y.sum()

    with torch.inference_mode():
        read, unread = (
            genbound.measures(kind(*layers), data, init=kind(*starts), examples=100, extra=slope)
            for kind in (nn.Sequential, Branching)
        )
    assert set(unread.not_applicable) == set(read.not_applicable) | NEED_A_GRAPH
    found = {name: value for name, value in unread.measures.items() if value is not None}
    assert found == pytest.approx({name: read.measures[name] for name in found}, rel=0.02)
    with pytest.raises(genbound.InputError, match="not this model's initialisation"):
        genbound.measures(Branching(*layers), data, init=nn.Linear(6, 3))


def test_a_dictionary_of_inputs_and_one_output():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(9, 1, sparse=True)

        def forward(self, input_ids, attention_mask):
            return (self.words(input_ids)[..., 0] * attention_mask).sum(1)

    model, ids, mask = Masked(), torch.randint(9, (40, 5)), torch.randint(2, (40, 5))
    leads = model(ids, mask).detach() - 0.25
    loader = [{"input_ids": ids, "attention_mask": mask, "labels": (leads > 0).long()}]
    loader = torch.utils.data.DataLoader(loader, batch_size=None)
    found = genbound.measures(
        model, loader, threshold=0.25, only="inverse_margin,sharpness"
    ).measures
    assert found["sharpness"] is None  # Its gradient is sparse.
    assert found["inverse_margin"] == pytest.approx(sorted(leads.abs().tolist())[3] ** -2, rel=1e-4)


@pytest.mark.parametrize("middle", [nn.BatchNorm1d(3), nn.LayerNorm(3)])
def test_the_model_is_left_as_it_was(middle):
    last = prune.l1_unstructured(nn.Linear(3, 2), "weight", 0.5)
    model = nn.Sequential(MergingAdapter(), middle, nn.Dropout().eval(), last)
    table = pd.DataFrame(torch.randn(30, 5), columns=list("abcde")).assign(kind=[0, 1] * 15)
    model(torch.randn(4, 5)).square().sum().backward()
    with unchanged(model):
        assert genbound.measures(model, table, label="kind", draws=1).label == "kind"
        assert torch.equal(last.weight, last.weight_orig * last.weight_mask)
        assert "norm/3" in genbound.Tracker(model, table, label="kind")()
