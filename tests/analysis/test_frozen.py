"""A frozen part counts as data, whatever it computes, and only if it provably is frozen."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import genbound
from genbound import InputError
from tests.analysis.known_error import evaluate


def task(n=600, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=n)
    x = rng.normal(size=(n, 6)) + 4 * np.eye(3, 6)[y]
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y)


class Backbone(nn.Module):
    """It has no Lipschitz rule, and branches on its input."""

    def __init__(self):
        super().__init__()
        self.wide, self.norm = nn.Linear(6, 16), nn.BatchNorm1d(16)

    def forward(self, x):
        x = x.clamp(-50, 50) if x.abs().max() > 50 else x
        hidden = self.norm(self.wide(x))
        return hidden + 0.1 * torch.sin(hidden) ** 2


class Tuned(nn.Module):
    def __init__(self, ending=lambda model, x, h: model.head(h), head=None):
        super().__init__()
        self.backbone, self.head, self.ending = Backbone(), head or nn.Linear(16, 3), ending

    def forward(self, x):
        return self.ending(self, x, self.backbone(x))


def tune(model, head, features, y):
    """Train the head alone, and return the model as it was before."""
    init = copy.deepcopy(model.eval())
    optimizer = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(features.detach()), y).backward()
        optimizer.step()
    return init


def tuned(*arguments, **keywords):
    model, (x, y) = Tuned(*arguments, **keywords).eval(), task()
    return model, tune(model, model.head, model.backbone(x), y)


def test_a_head_on_a_frozen_backbone_is_the_same_head_on_its_features():
    (model, init), (x, y) = tuned(), task()
    before = copy.deepcopy(model.state_dict())
    alone = genbound.analyze(model.head, (model.backbone(x).detach(), y), init=init.head)
    for start in (init, init.state_dict()):
        report = genbound.analyze(model, (x, y), init=start)
        assert [layer.name for layer in report.layers] == ["head"]
        assert report.bounds["head"].value < 0.3
        for name in ("vc", "covering", "pac-bayes-margin"):
            uncapped = alone.bounds[name].log10_uncapped
            assert report.bounds[name].log10_uncapped == pytest.approx(uncapped, abs=1e-4)
        assert {"frozen-part", "unseen-init"} <= {note.code for note in report.assumptions}
        assert not report.warnings and report.lipschitz_upper is None
        assert report.lipschitz_after_preprocessing == pytest.approx(alone.lipschitz_upper)
    assert all(torch.equal(before[name], x) for name, x in model.state_dict().items())
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    assert "head" not in genbound.analyze(model, (x, y)).bounds


def test_the_tracker_gives_the_bounds_of_analyze_and_pays_for_each_count():
    (model, init), data = tuned(), task()
    tracker = genbound.Tracker(model, data, init=init)
    first, second = tracker(), tracker()
    bounds = genbound.analyze(model, data, init=init).bounds
    noisy = bounds.pop("pac-bayes-sharpness").value
    assert noisy < first["bound/pac-bayes-sharpness"] < second["bound/pac-bayes-sharpness"] < 0.5
    for name, bound in bounds.items():
        assert second[f"bound/{name}"] == bound.value
        assert second[f"log10_uncapped/{name}"] == bound.log10_uncapped


def test_a_tracker_starts_on_an_untrained_output_that_ranks_backwards():
    x, model = task()[0], nn.Linear(6, 1)
    y = (model(x)[:, 0] < model(x).median()).long()
    assert genbound.Tracker(model, (x, y))()["bound/vc"] == 1


def test_a_tracker_gives_no_bound_for_a_second_choice_of_trained_layers():
    x, y = task()
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    tracker = genbound.Tracker(model, (x, y), init=copy.deepcopy(model))
    tune(model, model[2], model[:2](x), y)
    assert tracker()["bound/head"] < 1
    tune(model, model, x, y)
    with pytest.warns(UserWarning, match="new Tracker"):
        assert {value for key, value in tracker().items() if key.startswith("bound/")} == {1}


def test_a_hidden_layer_after_the_frozen_part_gets_the_other_bounds():
    head = nn.Sequential(nn.Linear(16, 4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 3))
    model, init = tuned(lambda m, x, h: m.head(h).view(len(x), -1).softmax(1), head)
    report = genbound.analyze(model, task(), init=init)
    assert [layer.name for layer in report.layers] == ["head.0", "head.3"]
    assert "covering" in report.bounds and "head.0 is a hidden" in report.not_applicable["head"]


def test_a_backbone_that_came_with_another_head():
    model, init = tuned()
    init.head = nn.Linear(16, 1000)
    assert genbound.analyze(model, task(), init=init).bounds["head"].value < 0.3


@pytest.mark.parametrize("name", ["backbone.wide.weight", "backbone.norm.running_var"])
def test_one_changed_number_ends_the_frozen_part(name):
    model, init = tuned()
    init.state_dict()[name].view(-1)[0] *= 1 + 2**-22
    report = genbound.analyze(model, task(), init=init)
    assert not report.bounds and report.verdict is None
    assert name in report.not_applicable["head"]


def scaled_by_a_loose_tensor(model, x, h):
    return model.head(torch.sin(h * model.loose[0]) + h)


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (lambda m, x, h: m.head(h) if x.max() < 1e3 else -m.head(h), "may branch"),
        (lambda m, x, h: m.head(h) * (1 if m.head(h).max() < 1e3 else -1), "may branch"),
        (lambda m, x, h: torch.where(x[:, :1] < 1e3, m.head(h), 0), "more than one array"),
        (lambda m, x, h: torch.tensor(m.head(h).tolist()), "may branch"),
        (lambda m, x, h: m.head(h).clamp(max=1e3), "hidden layer"),
        (scaled_by_a_loose_tensor, "sin has no known"),
    ],
)
def test_a_model_that_only_acts_like_its_head_on_these_rows(ending, reason):
    model, init = tuned(ending)
    model.loose = init.loose = [torch.full((16,), 0.01)]
    report = genbound.analyze(model, task(), init=init)
    assert reason in report.not_applicable["head"]


def test_what_cannot_show_that_a_part_was_frozen():
    model, init = tuned()
    model.backbone.shift = torch.zeros(16)  # No state dict holds it.
    model.backbone.norm.register_forward_hook(lambda part, x, y: y + model.backbone.shift)
    assert "head" not in genbound.analyze(model, task(), init=init.state_dict()).bounds
    init.backbone = model.backbone
    with pytest.raises(InputError, match="shares the memory"):
        genbound.analyze(model, task(), init=init)
    same = genbound.analyze(model, task(), init=copy.deepcopy(model))
    assert "own tensors" in same.not_applicable["head"]
    model, init = tuned()
    init.head.load_state_dict({key: 1.001 * x for key, x in model.head.state_dict().items()})
    with pytest.raises(InputError, match="suspicious-init"):
        genbound.analyze(model, task(), init=init)


def test_weights_that_the_initialisation_shares_are_not_frozen_and_no_reference():
    x, y = task()
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    state = model.state_dict()  # No copy, so it follows the training.
    model[2] = nn.Linear(16, 3)
    tune(model, model, x, y)
    model.requires_grad_(False)
    plain = genbound.analyze(model, (x, y))
    for init in (state, nn.Sequential(*model[:2], nn.Linear(16, 3))):
        report = genbound.analyze(model, (x, y), init=init, assume="shared-init")
        assert "memory of 0.weight" in report.not_applicable["head"]
        assert report.verdict == plain.verdict
        assert [note.code for note in report.assumed] == ["shared-init"]


class Recalling(nn.Module):
    """Its one feature is the label of the nearest training row, which no tensor of it holds."""

    def __init__(self, recall):
        super().__init__()
        self.recall, self.head = recall, nn.Linear(1, 2)

    def forward(self, x):
        return self.head(self.recall(self, x))


def nearest(x, rows, labels):
    return x.new_tensor(labels)[torch.cdist(x, x.new_tensor(rows)).argmin(1), None]


COINS = task(200)[0], torch.randint(2, (200,), generator=torch.Generator().manual_seed(0))
KEPT = COINS[0].numpy(), COINS[1].float().numpy()


@pytest.mark.parametrize(
    ("recall", "memory", "reason"),
    [
        (lambda m, x: nearest(x, *m.memory), KEPT, "reads memory"),
        (lambda m, x: nearest(x, *m.memory), [part.tolist() for part in KEPT], "reads memory"),
        (lambda m, x: nearest(x, *KEPT), None, "reads an array"),
    ],
)
def test_labels_that_are_kept_outside_tensors(recall, memory, reason):
    model = Recalling(recall)
    init = copy.deepcopy(model)
    model.memory = memory
    tune(model, model.head, recall(model, COINS[0]), COINS[1])
    for start in (None, init.state_dict(), init):
        report = genbound.analyze(model, COINS, init=start)
        assert report.train.errors == 0 and report.verdict is None
    assert reason in report.not_applicable["head"]


def test_an_attribute_counts_if_it_is_read_and_has_changed():
    def ending(model, x, h):
        return model.head((h + model.shift * h.new_tensor(model.mask)).relu())

    model, (x, y) = Tuned(ending).eval(), task()
    model.shift, model.mask = 0.5, np.ones(16)
    init = tune(model, model.head, (model.backbone(x) + 0.5).relu(), y)
    model.epochs, model.losses = 60, np.ones(60)
    assert genbound.analyze(model, (x, y), init=init).bounds["head"].value < 0.3
    init.shift = 0.0
    assert "reads shift" in genbound.analyze(model, (x, y), init=init).not_applicable["head"]


def test_a_state_dict_does_not_vouch_for_columns_that_it_leaves_out():
    model, (x, y) = Tuned(lambda m, x, h: m.head(h[:, m.picked].sin())), task()
    model.register_buffer("picked", torch.arange(16).flip(0), persistent=False)
    init = tune(model.eval(), model.head, model.backbone(x).flip(1).sin(), y)
    assert "head" in genbound.analyze(model, (x, y), init=init).bounds
    assert "head" not in genbound.analyze(model, (x, y), init=init.state_dict()).bounds


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_backbone():
    model, init = tuned()
    model.backbone = torch.jit.script(model.backbone)
    assert "TorchScript" in genbound.analyze(model, task(), init=init).not_applicable["head"]


def test_a_standardiser_before_the_head_is_never_frozen():
    x, y = task()
    model = nn.Sequential(Backbone(), nn.BatchNorm1d(16, affine=False), nn.Linear(16, 3)).eval()
    raw = model[0](x).detach()
    model[1].running_mean, model[1].running_var = raw.mean(0), raw.var(0)
    init = tune(model, model[2], model[1](raw), y)
    evaluated = evaluate(model, (x, y), init=init)
    assert np.allclose(evaluated.examples.arrays()[0], raw, atol=1e-5)
    assert torch.equal(evaluated.reference[0].weight, init[2].weight.double())


def test_features_without_weights_need_no_initialisation():
    class Waves(nn.Linear):
        def forward(self, x):
            return super().forward(torch.cat([x, x.sin()], 1))

    model, (x, y) = Waves(12, 3), task()
    tune(model, model, x, y)
    assert genbound.analyze(model, (x, y)).bounds["head"].value < 0.3


@pytest.mark.filterwarnings("ignore")
def test_onnx_files(tmp_path):
    x, y = task()
    model = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.Linear(16, 3), nn.Softmax(1))
    init = tune(model, model[2], model[:2](x), y)
    thawed = copy.deepcopy(init)
    thawed[0].bias.data[0] += 1e-3
    for name, module in {"model": model, "init": init, "thawed": thawed}.items():
        torch.onnx.export(
            module, (x[:2],), tmp_path / f"{name}.onnx", dynamo=False, input_names=["x"],
            dynamic_axes={"x": [0]},
        )  # fmt: skip
    report = genbound.analyze(tmp_path / "model.onnx", (x, y), init=tmp_path / "init.onnx")
    assert report.bounds["head"].value < 0.3 and len(report.layers) == 1
    report = genbound.analyze(tmp_path / "model.onnx", (x, y), init=tmp_path / "thawed.onnx")
    assert "0.bias" in report.not_applicable["head"]


def test_a_transformer_with_a_loader_of_dictionaries():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=16, initializer_range=0.3,
    )  # fmt: skip
    model = transformers.BertForSequenceClassification(config).eval()
    y = torch.randint(2, (513,))
    ids, mask = torch.randint(2, 30, (513, 5)), torch.ones(513, 5, dtype=torch.long)
    ids[:, 0], mask[::3, 3:] = y, 0
    init = tune(model, model.classifier, model.bert(ids, mask).pooler_output, y)
    rows = [
        {"input_ids": i, "attention_mask": m, "labels": c}
        for i, m, c in zip(ids, mask, y, strict=True)
    ]
    report = genbound.analyze(model, DataLoader(rows, 50), init=init.state_dict())
    assert report.verdict.value < 0.4 and report.bounds["head"].value < 0.4
    assert [layer.name for layer in report.layers] == ["classifier"]


def test_trained_weights_in_a_subclass_of_list_are_not_taken_for_frozen():
    class Pile(list):
        pass

    class Stacked(nn.Module):
        def __init__(self):
            super().__init__()
            self.front, self.head = nn.Linear(64, 256), nn.Linear(8, 2)
            self.weight = nn.Parameter(0.1 * torch.randn(8, 256))

        def forward(self, x):
            hidden = self.front(x).relu() @ torch.cat(Pile([self.weight])).T
            return self.head(hidden.relu())

    torch.manual_seed(0)
    x, coins, model = torch.randn(400, 64), torch.randint(2, (400,)), Stacked()
    init, optimizer = (
        copy.deepcopy(model),
        torch.optim.Adam([model.weight, model.head.weight], 0.01),
    )
    for _ in range(400):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), coins).backward()
        optimizer.step()
    report = genbound.analyze(model, (x, coins), init=init)
    assert report.train.errors < 20
    assert all(bound.value >= 0.5 for bound in report.bounds.values())
