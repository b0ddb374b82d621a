"""Users' own architectures, priors and trained networks."""

import copy
from dataclasses import astuple

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import genbound
from genbound._certify.modules import GraphModule, Rescale
from genbound._certify.opening import Request, open_job
from genbound._certify.predicting import StoredGraph
from genbound._certify.proving import check_supplied
from genbound._data.sample import open_sample
from genbound._models.torch.zoo import build
from genbound._network.onnx_writer import to_onnx
from genbound._network.torch_reader import trace
from genbound._train.loop import Settings, fit
from tests.certify.conftest import blobs


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)
        self.even, self.head = nn.LayerNorm(8), nn.Linear(8, 1)
        self.register_buffer("mask", torch.rand(8) + 0.5)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu().flatten(1)
        return self.head(self.even(x * self.mask)).sigmoid()


def job_for(data, **request):
    options = {key: request.pop(key) for key in ("label", "classes") if key in request}
    return open_job(Request(options=options, **request), open_sample(data, options))


def prove(job):
    job.learn()
    return job.bound(job.delta)[0]


def codes(notes):
    return {note.code for note in notes}


def trained(module, x, y, epochs=60):
    module = copy.deepcopy(module)
    fit(module, torch.tensor(x), torch.tensor(y), Settings(epochs=epochs, lr=0.03))
    return module


def test_an_own_module_is_left_alone_and_needs_its_code_to_verify(tmp_path):
    (x, y), model = blobs(300, (1, 4, 4)), Net()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = genbound.certify(model, train=(x, y), method="pac-bayes", epochs=80, passes=20)
    assert model.training and torch.get_rng_state().equal(state)
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    assert "fixed-buffers" in codes(found.assumptions)
    frozen = next(note for note in found.warnings if note.code == "frozen-weights")
    assert "norm.weight" in frozen.message and "even.bias" in frozen.message

    found.save(tmp_path / "out")
    unseen, labels = blobs(300, (1, 4, 4), seed=1)
    assert np.mean(genbound.load(tmp_path / "out").predict(unseen) != labels) <= found.value < 0.4
    assert genbound.verify(tmp_path / "out", (x, y)).status == "incomplete"
    assert genbound.verify(tmp_path / "out", (x, y), arch=Net()).value == found.value


def test_a_model_gives_its_architecture_and_none_of_its_weights():
    data, model = blobs(100), build("mlp:8", (4,), 2)
    starts = [job_for(data, model=m).start() for m in (model, trained(model, *data, 2))]
    assert all(a.equal(b) for a, b in zip(*(s.parameters() for s in starts), strict=True))


@pytest.mark.parametrize(
    ("estimator", "arch"),
    [
        (LogisticRegression(), "linear"),
        (make_pipeline(StandardScaler(), MLPClassifier(7)), "mlp:7"),
    ],
)
def test_an_estimator_gives_its_architecture(estimator, arch):
    assert job_for(blobs(50), model=estimator).recipe.arch == arch


def test_a_prior_that_has_memorised_the_rows_is_refused_and_an_accurate_one_is_not():
    x, y = blobs(100, (30,))[0], np.random.default_rng(5).integers(0, 2, 100)
    with pytest.raises(genbound.InputError, match="suspicious-prior"):
        genbound.certify(train=(x, y), prior=trained(build("mlp:64", (30,), 2), x, y))
    accurate = trained(build("linear", (4,), 2), *blobs(200, seed=1))
    check_supplied(job_for(blobs(400), method="pac-bayes", prior=accurate), None)


def test_an_init_that_is_equal_or_close_to_the_trained_weights_is_refused():
    data, untrained = blobs(200), build("mlp:8", (4,), 2)
    model = trained(untrained, *data, 10)
    with pytest.raises(genbound.InputError, match="same weights"):
        job_for(data, near=model, init=model)
    close = copy.deepcopy(model)
    close.fc1.weight.data += 1e-3
    with pytest.raises(genbound.InputError, match="nearly the trained weights"):
        check_supplied(job_for(data, near=model, init=close), None)
    check_supplied(job_for(data, near=model, init=untrained), None)


def parameters(file):
    layers = genbound.profile(file, blobs(8)).weights
    return np.concatenate([np.append(layer.weight, layer.bias) for layer in layers])


def test_a_neighbour_of_what_train_wrote(tmp_path, cli):
    x, y = blobs(400)
    np.savez(tmp_path / "data.npz", x=x * 100, y=y)
    data, model = ["--train", tmp_path / "data.npz"], tmp_path / "m.onnx"
    assert cli("train", *data, "--arch", "mlp:8", "--scale", 0.01, "--out", model).status == 0
    near = ["--near", model, "--init", tmp_path / "m.init.onnx", "--epochs", 80]
    run = cli("certify", *data, *near, "--out", tmp_path / "out")
    assert run.status == 0, run.err
    found = genbound.load(tmp_path / "out")
    assert "neighbour" in found.statement and "supplied-init" in codes(found.assumptions)
    assert "suspicious-prior" not in codes(found.warnings)
    drawn = genbound.certify(
        train=(x * 100, y),
        near=model,
        init=near[3],
        method="single-draw",
        epochs=5,
        out=tmp_path / "draw",
    )
    own, trained, init = map(parameters, (tmp_path / "draw/model.onnx", model, near[3]))
    expected = [np.linalg.norm(a - b) for a, b in ((own, trained), (own, init), (trained, init))]
    assert astuple(drawn.neighbour) == pytest.approx(expected, rel=1e-4)
    assert found.neighbour.trained_from_init == drawn.neighbour.trained_from_init
    assert "from the trained network's" in " ".join(run.out.split())
    assert found.n == 400 and np.mean(found.predict(x * 100) != y) <= found.value < 0.3
    assert cli("verify", tmp_path / "out", *data).status == 0


def test_a_prior_whose_file_begins_with_wavelet_features_keeps_them(tmp_path):
    x, y = blobs(40, (1, 8, 8))
    prior = build("linear", (1, 8, 8), 2, features="gabor").eval()
    (file := tmp_path / "prior.onnx").write_bytes(to_onnx(prior, (1, 8, 8), fixed=1))
    job = job_for((x, y), method="pac-bayes", prior=file)
    assert job.recipe.features == "gabor"
    torch.testing.assert_close(job.start()(job.prepared(x)), prior(torch.tensor(x)))


def test_pick_to_learn_replays_a_network():
    job = job_for(blobs(120), method="pick-to-learn", model=build("mlp:8", (4,), 2), epochs=5)
    assert prove(job).value < 0.4
    assert job.replay() == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "pacbayes"}, "Did you mean 'pac-bayes'"),
        ({"prior_fraction": 1}, "prior_fraction"),
        ({"prior_fraction": 0.95}, "Too few rows"),
        ({"delta": 1}, "delta"),
        ({"tries": 0}, "tries"),
        ({"epochs": 10**9}, "1,000,000"),
        ({"method": "recursive", "passes": 10**9}, "100,000"),
        ({"arch": "trees", "epochs": 3}, "no use for epochs="),
        ({"passes": 3}, "passes= is for pac-bayes and recursive only"),
        ({"near": nn.Linear(4, 2)}, "go together"),
        ({"arch": "kernel"}, "pick-to-learn only"),
        ({"arch": "cnn"}, "needs images"),
        ({"features": "gabor"}, "need images"),
        ({"model": nn.Linear(5, 2)}, "does not run"),
        ({"model": lambda x: x[:, :2]}, "it is with holdout"),
        ({"train": (np.zeros((40, 2)), np.zeros(40))}, "class"),
        (
            {"model": nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2, track_running_stats=False))},
            "other rows",
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(genbound.InputError, match=message):
        genbound.certify(**{"train": blobs(40), "out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_a_graph_with_pooling_is_written_for_any_batch_size():
    model, x = build("cnn:2", (1, 8, 8), 2).eval(), torch.rand(5, 1, 8, 8)
    graph = GraphModule(trace(model, (1, 8, 8))())
    written = StoredGraph("graph.onnx", to_onnx(graph, (1, 8, 8)))
    torch.testing.assert_close(torch.tensor(written.scores(x.numpy())), model(x))


def test_flat_pixels_share_one_spread_and_other_columns_do_not():
    pixels = torch.randint(0, 256, (50, 64)).float()
    pixels[1:, 0] = 0
    assert len(Rescale.fitted(pixels, 64).std.unique()) == 1
    columns = pixels * torch.logspace(-3, 3, 64)
    assert Rescale.fitted(columns, 64)(columns).std(0).tolist() == pytest.approx([1] * 64, rel=0.02)


def test_a_module_that_keeps_its_activations_can_be_compressed():
    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 2)

        def forward(self, x):
            self.hidden = self.first(x).relu()
            return self.last(self.hidden)

    x = np.random.default_rng(0).standard_normal((1000, 4)).astype(np.float32)
    assert genbound.certify(Keeps(), (x, x[:, 0] > 0), method="compression", epochs=5).value < 0.7
