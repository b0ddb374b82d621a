"""A model's file, as people save it, gives the errors of the model that was saved."""

import copy
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model

import genbound
from genbound import InputError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 4)).astype(np.float32)
Y = (X[:, 0] + RNG.normal(size=200) > 0).astype(int)
FACTORIES = """
from torch import nn

def plain():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))

def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(2))

def tied():
    model = plain()
    model[2].weight = model[0].weight
    return model
"""


def build(name="plain", seed=3):
    names = {}
    exec(FACTORIES, names)
    torch.manual_seed(seed)
    model = names[name]()
    model[4].bias.data -= model(torch.from_numpy(X)).mean(0).detach()
    return model


def errors_of(model):
    return int((model(torch.from_numpy(X)).argmax(1).numpy() != Y).sum())


def judged(path, **options):
    return genbound.analyze(path, holdout=(X, Y), **options)


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "nets.py").write_text(FACTORIES)
    return lambda name: name if name == "mlp" else f"{tmp_path / 'nets.py'}:{name}"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "model_best.pth.tar")
        return tmp_path / "model_best.pth.tar"

    return save


def prefixed(prefix, model):
    return {prefix + key: x for key, x in model.state_dict().items()}


def with_optimizer(model):
    optimizer = torch.optim.Adam((twin := copy.deepcopy(model)).parameters())
    twin(torch.from_numpy(X)).sum().backward()
    optimizer.step()
    return {"epoch": 3, "weights": model.state_dict(), "optimizer": optimizer.state_dict()}


CHECKPOINTS = {
    "any one prefix": lambda model: {"state_dict": prefixed("system._module.", model)},
    "averaged": lambda model: torch.optim.swa_utils.AveragedModel(model).state_dict(),
    "any one key": with_optimizer,
    "beside widths": lambda model: {"state_dict": model.state_dict(), "net": [4, 2]},
    "beside results": lambda model: [
        {
            "net": {"model": model.state_dict()},
            "confusion": torch.eye(2),
            "log": {"a": torch.ones(3)},
        }
    ],
}


@pytest.mark.parametrize("arch", ["mlp", "plain", "lazy"])
@pytest.mark.parametrize("form", CHECKPOINTS)
def test_a_checkpoint_loads(saved, factory, form, arch):
    model = build()
    report = judged(saved(CHECKPOINTS[form](model)), arch=factory(arch))
    assert report.holdout.errors == errors_of(model)
    assert len(report.layers) == 3
    assert "checkpoint-choice" not in [note.code for note in report.warnings]


def test_a_set_of_weights_is_chosen_beside_a_loose_matrix(saved):
    model = build()
    path = saved({"ema": model.state_dict(), "confusion": torch.eye(2)})
    assert judged(path, arch="mlp", weights="ema").holdout.errors == errors_of(model)


def test_keys_that_differ_only_in_a_wrapper_are_not_merged(saved):
    path = saved({"weight": torch.ones(2, 4), "module.weight": torch.zeros(2, 4)})
    with pytest.raises(InputError):
        judged(path, arch="linear")


def test_tied_weights_are_stored_once_or_alike(tmp_path, saved, factory):
    save_model(model := build("tied"), tmp_path / "a.safetensors")
    assert judged(tmp_path / "a.safetensors", arch=factory("tied")).holdout.errors == errors_of(
        model
    )
    with pytest.raises(InputError, match=r"Missing key.*\d\.weight"):
        judged(tmp_path / "a.safetensors", arch=factory("plain"))
    with pytest.raises(InputError, match=r"0\.weight and 2\.weight differ"):
        judged(saved(build().state_dict()), arch=factory("tied"))


def test_of_two_sets_of_weights_the_choice_is_told_or_refused(saved, factory):
    model, other = build(), build(seed=4)
    assert errors_of(model) != errors_of(other)
    both = {"model_ema": {"shadow": other.state_dict()}, "model": model.state_dict()}
    with pytest.raises(InputError, match=r"'model', 'model_ema.shadow'.*weights='model_ema"):
        judged(saved(both), arch="mlp")
    flat = prefixed("net.", model) | prefixed("ema.", other)
    for content, key, wanted in [
        (both, "model", model),
        (both, "model_ema", other),
        (flat, "ema", other),
    ]:
        result = genbound.holdout((X, Y), model=saved(content), arch="mlp", weights=key)
        assert result.errors == errors_of(wanted)
    with pytest.raises(InputError, match="several sets of weights: 'student', 'teacher'"):
        judged(saved({"student": model.state_dict(), "teacher": other.state_dict()}), arch="mlp")
    with pytest.raises(InputError, match="several sets of weights: 'model', 'ema'"):
        judged(saved({"model": [model.state_dict()] * 2, "ema": other.state_dict()}), arch="mlp")
    with pytest.raises(InputError, match="Unexpected key"):
        judged(saved(prefixed("net.", model) | prefixed("ema.", other)), arch=factory("plain"))


@pytest.mark.parametrize("arch", [None, "mlp", "plain"])
def test_an_adapter_alone_is_refused(tmp_path, factory, arch):
    state = {"0.lora_A.weight": torch.ones(1, 4), "0.lora_B.weight": torch.ones(2, 1)}
    save_file(state, tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match="LoRA adapter"):
        judged(tmp_path / "adapter_model.safetensors", arch=arch and factory(arch))


@pytest.mark.parametrize("suffix", [".json", ".ubj"])
def test_xgboost_keeps_its_early_stop(tmp_path, suffix):
    xgboost = pytest.importorskip("xgboost")
    model = xgboost.XGBClassifier(n_estimators=30, early_stopping_rounds=20, n_jobs=1)
    model.fit(X[:150], Y[:150], eval_set=[(X[150:], Y[150:])], verbose=False)
    stopped = (model.predict(X) != Y).sum()
    whole = ((model.get_booster().predict(xgboost.DMatrix(X)) > 0.5) != Y).sum()
    assert stopped != whole
    for source, errors in [(model, stopped), (model.get_booster(), whole)]:
        source.save_model(path := tmp_path / f"a{suffix}")
        assert judged(path).holdout.errors == errors
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="cut short"):
        judged(path)


def test_lightgbm(tmp_path):
    lightgbm = pytest.importorskip("lightgbm")
    model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(X, Y)
    text, path = model.booster_.model_to_string(), tmp_path / "a.txt"
    path.write_text(text, newline="\r\n")
    assert judged(path).holdout.errors == ((model.booster_.predict(X) > 0.5) != Y).sum()
    path.write_text(text[: len(text) // 2])
    with pytest.raises(InputError, match="cut short"):
        judged(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_keras_needs_trust(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, activation="softmax")])
    model.save(path := tmp_path / f"a{suffix}")
    with pytest.raises(InputError, match="trust=True"):
        judged(path)
    assert (
        judged(path, trust=True).holdout.errors == (model.predict_on_batch(X).argmax(1) != Y).sum()
    )


def test_a_folder_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    config = transformers.BertConfig(
        vocab_size=13, hidden_size=8, num_hidden_layers=1, num_attention_heads=1,
        intermediate_size=8, initializer_range=1.0,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path)
    texts, y = [" ".join(RNG.choice(words[5:], 4)) for _ in range(40)], Y[:40]
    ids = tokenizer(texts, return_tensors="pt").input_ids
    errors = (model(ids).logits.argmax(1).numpy() != y).sum()
    assert genbound.analyze(tmp_path, holdout=(ids, y)).holdout.errors == errors
    tokenizer.save_pretrained(tmp_path)
    assert genbound.analyze(tmp_path, holdout=(texts, y)).holdout.errors == errors
    model.bert.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="'BertModel', which has no head"):
        judged(tmp_path)
    config.architectures = ["BertForSequenceClassification"]
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lacks the weights 'classifier\.bias'"):
        judged(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"learner": 1}', "pip install xgboost"),
        ("a.txt", "tree\nend of parameters\n", "pip install lightgbm"),
        ("a.h5", "", "pip install keras"),
        ("config.json", "{}", "not an XGBoost model"),
        ("a.txt", "1,2", "not a LightGBM model"),
        ("a.weights.h5", "", "weights alone"),
        ("a.tflite", "", "Export the model to ONNX"),
        ("", "", r"without config\.json"),
    ],
)
def test_other_files_say_what_is_needed(tmp_path, monkeypatch, name, text, message):
    for library in ("xgboost", "lightgbm", "keras"):
        monkeypatch.setitem(sys.modules, library, None)
    if name:
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        judged(tmp_path / name, trust=True)
