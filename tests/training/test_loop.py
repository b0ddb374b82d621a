import pytest
import torch
from torch import nn

from genbound import InputError
from genbound._models.model import seeded
from genbound._train.loop import DivergedError, Settings, fit
from tests.training.tasks import blobs, error


def network():
    with seeded(0):
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 2))


def weights(model):
    return torch.cat([value.flatten() for value in model.state_dict().values()])


def test_sgd_follows_the_formula_with_a_rate_for_each_group():
    model = nn.ParameterList([torch.ones(()), torch.ones(())])
    settings = Settings(epochs=2, optimizer="sgd", lr=0.1, momentum=0.5)
    groups = [{"params": [model[0]]}, {"params": [model[1]], "lr": 0.2}]
    fit(model, *blobs(4), settings, loss=lambda x, y: model[0] + model[1], groups=groups)
    # The gradient is 1, the velocity 1 then 1.5, and the cosine 1 then 0.5.
    assert [p.item() for p in model] == pytest.approx([1 - 0.1 * 1.75, 1 - 0.2 * 1.75])


def test_each_epoch_sees_each_row_once_and_no_batch_of_one():
    model, seen = network(), []

    def loss(x, y):
        seen.append(y)
        return model(x).sum()

    fit(model, torch.randn(33, 8), torch.arange(33), Settings(epochs=1, batch_size=32), loss=loss)
    assert sorted(torch.cat(seen).tolist()) == list(range(33))
    assert [len(rows) for rows in seen] == [17, 16]


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, optimizer):
    data, settings = blobs(200), Settings(epochs=4, lr=0.05, optimizer=optimizer)
    options = {"augment": lambda x: x + 0.1 * torch.randn_like(x), "checkpoint": tmp_path / "state"}
    whole, state = network(), torch.get_rng_state()
    losses = fit(whole, *data, settings, augment=options["augment"])
    assert torch.equal(state, torch.get_rng_state())
    assert error(whole, *data) < 0.1

    steps = []

    def kill():
        steps.append(None)
        if len(steps) == 6:  # An epoch has two steps, so two epochs are stored by now.
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(network(), *data, settings, after_step=kill, **options)
    resumed = network()
    assert fit(resumed, *data, settings, after_step=kill, **options) == losses
    assert len(steps) == 6 + 4
    assert torch.equal(weights(resumed), weights(whole))


def test_a_checkpoint_of_other_data_is_not_resumed_and_a_damaged_one_is_named(tmp_path):
    path, settings, first, second = tmp_path / "state", Settings(epochs=1), network(), network()
    fit(network(), *blobs(50, seed=1), settings, checkpoint=path)
    fit(first, *blobs(50), settings, checkpoint=path)
    fit(second, *blobs(50), settings)
    assert torch.equal(weights(first), weights(second))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="remove it"):
        fit(network(), *blobs(50), settings, checkpoint=path)


def test_it_stops_at_the_first_epoch_whose_loss_is_low_enough():
    losses = fit(network(), *blobs(500), Settings(lr=0.01))
    assert fit(network(), *blobs(500), Settings(lr=0.01), stop_loss=losses[1]) == losses[:2]


def test_divergence_is_an_error():
    model, settings = nn.Linear(8, 1), Settings(optimizer="sgd", lr=1e9)
    with pytest.raises(DivergedError, match="learning rate"):
        fit(model, *blobs(500), settings, loss=lambda x, y: model(x).square().mean())


@pytest.mark.parametrize(
    "bad",
    [
        {"epochs": -1},
        {"epochs": 1.5},
        {"batch_size": 0},
        {"lr": float("nan")},
        {"momentum": 1},
        {"optimizer": "adma"},
        {"schedule": "linear"},
        {"device": "abacus"},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Settings(**bad)


def test_cuda_training_learns_and_leaves_the_generator_alone(cuda):
    model, (x, y), state = network(), blobs(500), torch.cuda.get_rng_state()
    fit(model, x, y, Settings(lr=0.05, device=cuda))
    assert error(model.cpu(), x, y) < 0.1
    assert torch.equal(state, torch.cuda.get_rng_state())
