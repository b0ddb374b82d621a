import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import genbound
from genbound._base.files import write_pair
from genbound._train.loop import usual_decay
from genbound._train.train import TrainingRecipe
from tests.training.tasks import blobs, error, trained


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = blobs(2000, size=4, spread=0.2)
    frame = pd.DataFrame(100 * x.numpy() + 7, columns=list("abcd"))
    frame.assign(label=np.array(["no", "sí"])[y]).to_csv("data.csv", index=False)
    return frame.to_numpy(), y.numpy()


def test_train_then_analyze_gives_a_bound_below_guessing(cli, table):
    command = (
        "train --train data.csv --test data.csv --out m.onnx --arch mlp:16 --no-bias --normalize "
        "--mean 7 --std 100 --regularize bound --lr 0.05 --json - --assume copied-from-train"
    )
    run = cli(*command.split())
    assert run.status == 0, run.err
    result = json.loads(run.out)
    assert result["label"] == "label"
    assert (result["classes"], result["parameters"]) == (["no", "sí"], 96)
    (logits,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": table[0]})
    errors = int((logits.argmax(1) != table[1]).sum())
    assert result["train"] == result["test"] == {"n": 2000, "errors": errors}

    report = genbound.analyze("m.onnx", "data.csv", init=result["init"])
    assert report.train.errors == errors
    assert report.bounds["frobenius"].value < 0.2


def test_a_convolutional_model_is_read_back_with_its_initialisation(tmp_path):
    x, y = blobs(300, classes=3, size=64, spread=0.1)
    data = (255 * x.view(-1, 8, 8), y)
    options = {"arch": "cnn:4", "regularize": "projection", "limit": 2, "lr": 0.01, "epochs": 5}
    result = genbound.train(data, out=tmp_path / "m.onnx", scale=1 / 255, **options)
    report = genbound.analyze(result.model, data, init=result.init)
    assert report.train == result.train
    assert 1.9 < max(layer.norm_upper for layer in report.layers) <= 2
    assert "not proved" in " ".join(str(result).split())
    result.save(tmp_path / "run.json")
    assert genbound.load(tmp_path / "run.json") == result


def test_each_penalty_lowers_what_it_names():
    x, y = blobs(500, classes=3)

    def sizes(**options):
        recipe = TrainingRecipe(arch="mlp:16", lr=0.03, epochs=20, **options)
        model = trained(x, y, 3, recipe)[0]
        assert error(model, x, y) < 0.1
        weight = model.fc1.weight
        return {
            "l1": weight.abs().sum(),
            "l2": weight.square().sum(),
            "spectral": torch.linalg.matrix_norm(weight, 2),
        }

    for name, size in sizes().items():
        assert sizes(regularize=name, strength=0.3 if name == "spectral" else 0.01)[name] < size / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--regularize spectal", "Did you mean 'spectral'"),
        ("--regularize projection --strength 0", "positive"),
        ("--limit 2", "--regularize projection"),
        ("--strength 0.1", "without --regularize"),
        ("--arch cnn", "needs images"),
        ("--arch net.py:narrow", "does not run on examples of shape (4,)"),
        ("--arch net.py:three", "has 3 classes, but the data has 2"),
        ("--test data.csv", "--assume copied-from-train"),
        ("--radius -1", "positive"),
        ("--radius 1 --normalize", "through --normalize"),
        ("--radius 1 --regularize l2", "Leave out --regularize"),
        ("--arch orthogonal:3", "must be even"),
        ("--test absent.csv", "no such file"),
        ("--json data.csv", "one of the inputs"),
        ("--optimizer ADAM", "Did you mean 'adam'"),
        ("--optimizer adamw --weight-decay -1", "positive"),
        ("--json m.init.onnx", "its own name"),
        ("--epochs 2000000", "--epochs must be at most 1,000,000"),
        ("--lr 1e300", "--lr must be at most"),
        ("--arch mlp:99999,99999", "The limit is 1,000,000,000"),
        ("--optimizer sgd --lr 1e30", "diverged"),
    ],
)
def test_bad_input_gives_one_message_and_no_model(cli, table, arguments, message):
    Path("net.py").write_text(
        "from torch.nn import Linear\nnarrow = lambda: Linear(3, 2)\nthree = lambda: Linear(4, 3)"
    )
    run = cli("train", "--train", "data.csv", "--out", "m.onnx", *arguments.split())
    assert run.status == 2
    assert message in run.err
    assert not list(Path().glob("*.onnx"))


@pytest.mark.parametrize("regularize", ["l1", "spectral", "projection", "bound"])
def test_cuda_recipes_learn(cuda, regularize):
    x, y = blobs(1000)
    recipe = TrainingRecipe(
        arch="mlp:16", regularize=regularize, normalize=True, lr=0.02, device=cuda
    )
    assert error(trained(x, y, 2, recipe)[0], x, y) < 0.1


def test_bounds_start_after_fixed_features(tmp_path):
    data = blobs(200)
    options = {"arch": "linear", "features": "random", "std": 0.5, "epochs": 3}
    result = genbound.train(data, out=tmp_path / "m.onnx", **options)
    report = genbound.analyze(result.model, data, init=result.init)
    assert report.train == result.train
    assert [layer.name for layer in report.layers] == ["fc1"]
    assert "frobenius" in report.bounds


def test_adamw_decays_the_weights_as_torchs_does():
    x, y = blobs(64)
    recipe = TrainingRecipe(
        arch="linear", optimizer="adamw", weight_decay=usual_decay("adamw"), lr=0.5
    )
    model, init = trained(x, y, 2, replace(recipe, epochs=1))
    optimizer = torch.optim.AdamW(init.parameters(), lr=0.5)
    torch.nn.functional.cross_entropy(init(x), y).backward()
    optimizer.step()
    torch.testing.assert_close(model.fc1.weight, init.fc1.weight)


def test_many_classes_and_one_hidden_layer_are_trained_for_sharpness():
    x, y = blobs(4000, classes=4, spread=0.2)
    recipe = TrainingRecipe(arch="mlp:8", regularize="bound", lr=0.02, epochs=3)
    verdict = genbound.analyze(trained(x, y, 4, recipe)[0], (x, y)).verdict
    assert verdict.bound == "pac-bayes-sharpness" and verdict.value < 0.25


@pytest.mark.parametrize("name", ["m.onnx", "m.init.onnx"])
def test_an_output_never_replaces_the_data(table, name):
    Path(name).symlink_to("data.csv")
    with pytest.raises(genbound.InputError, match="one of the inputs"):
        genbound.train("data.csv", out="m.onnx")


@pytest.mark.parametrize("earlier", [{}, {"a": b"old a", "b": b"old b"}])
def test_the_two_files_are_replaced_together_or_not_at_all(tmp_path, monkeypatch, earlier):
    def interrupted(source, target):
        if target.name == "b":
            raise KeyboardInterrupt
        return source.rename(target)

    for name, content in earlier.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_pair((tmp_path / "a", b"new"), (tmp_path / "b", b"new"))
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == earlier


def test_the_model_must_be_an_onnx_file():
    with pytest.raises(genbound.InputError, match="onnx file"):
        genbound.train(blobs(20), out="m.pt")


def test_the_stored_sample_opens():
    result = genbound.load(Path(__file__).parents[1] / "samples" / "training.json")
    assert (result.init, result.parameters, result.train.n) == ("model.init.onnx", 67, 150)
