"""Over random column types and file formats, the count is the library's own, or there is none."""

import os

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import genbound
from genbound import InputError

TEXT = {
    "words": ["Oslo", "Bonn", "Lyon", "Graz"],
    "digits": ["80331", "10115", "20095", "50667"],
    "zeros": ["01", "1", "001", "02"],
    "like gaps": ["None", "NA", "Low", "null"],
    "like truths": ["true", "False", "TRUE", "True"],
    "spaced": [" a", "a", "b ", "c d"],
    "empty": ["", "a", "b", "c"],
}
VALUES = TEXT | {
    "whole": [30, 10, 40, 20],
    "fractions": np.float32([0.1, 0.7, 0.3, 0.9]),
    "dates": pd.to_datetime(["2020-01-01", "2021-05-06", "2019-03-04", "2022-01-01"]),
}
WRITERS = {
    ".csv": lambda frame, path: frame.to_csv(path, index=False),
    ".tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    ".parquet": lambda frame, path: frame.to_parquet(path),
    ".jsonl": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    ".xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
ROWS = 80


def random_table(rng, kinds):
    """Two categorical columns, maybe ordered or with gaps, which decide the label together."""
    columns, label = {"z": rng.random(ROWS).astype("f4").round(2)}, np.zeros(ROWS, int)
    for name in "ab":
        codes = np.where(rng.random(ROWS) < rng.choice([0, 0.2]), -1, rng.integers(4, size=ROWS))
        values = kinds[rng.choice(list(kinds))]
        columns[name] = pd.Categorical.from_codes(codes, values, ordered=rng.random() < 0.2)
        label += codes % 2
    return pd.DataFrame(columns)[list(rng.permutation(list(columns)))], (label > 1).astype(int)


def plain(x):
    return x.astype({"a": object, "b": object})


def encoding(rng, impute=False):
    steps = [SimpleImputer(strategy="most_frequent")] if impute else []
    encoder = make_pipeline(*steps, OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer((encoder, ["b", "a"]), remainder="passthrough")
    return make_pipeline(columns, DecisionTreeClassifier(random_state=0))


def scikit_learn(rng, folder):
    x, y = random_table(rng, VALUES)
    if rng.random() < 0.2:
        x, model = plain(x), make_pipeline(FunctionTransformer(pd.DataFrame.copy), encoding(rng))
    elif rng.random() < 0.3:
        model = HistGradientBoostingClassifier(max_iter=5, learning_rate=1, min_samples_leaf=2)
    else:
        x, model = plain(x), encoding(rng, impute=rng.random() < 0.5)
        model = CalibratedClassifierCV(model, cv=2) if rng.random() < 0.3 else model
    return x, y, model.fit(x, y), model.predict(x)


def booster(rng, folder, model, kinds, suffix):
    x, y = random_table(rng, kinds)
    own = model.fit(x, y).predict(x)
    form = rng.choice(["estimator", "file", "function", "calibrated"])
    if form == "file":
        getattr(model, "booster_", model).save_model(folder / f"model{suffix}")
        return x, y, folder / f"model{suffix}", own
    if form == "calibrated":
        model = CalibratedClassifierCV(model, cv=2).fit(x, y)
        return x, y, model, model.predict(x)
    return x, y, (lambda rows: model.predict(rows)) if form == "function" else model, own


def xgboost(rng, folder):
    library = pytest.importorskip("xgboost")
    model = library.XGBClassifier(n_estimators=4, enable_categorical=True, n_jobs=1)
    return booster(rng, folder, model, TEXT | {"whole": VALUES["whole"]}, ".json")


def lightgbm(rng, folder):
    library = pytest.importorskip("lightgbm")
    small = {"min_child_samples": 2, "min_data_per_group": 2, "cat_smooth": 1}
    model = library.LGBMClassifier(n_estimators=4, learning_rate=1, verbose=-1, n_jobs=1, **small)
    return booster(rng, folder, model, {k: x for k, x in VALUES.items() if k != "dates"}, ".txt")


def onnx(rng, folder):
    x, y = random_table(rng, TEXT)
    x = plain(x).fillna("gap")
    types = [(k, (FloatTensorType if k == "z" else StringTensorType)([None, 1])) for k in x]
    content = to_onnx(encoding(rng).fit(x, y), initial_types=types).SerializeToString()
    (folder / "model.onnx").write_bytes(content)
    own = onnxruntime.InferenceSession(content).run(None, {k: x[[k]].to_numpy() for k in x})[0]
    return x, y, folder / "model.onnx", own


def numbers(rng):
    """Three columns of random numeric types, as a frame and as the array that a network takes."""
    types = rng.choice(["float32", "float64", "int16", "Int64", "bool"], 3)
    values = (3 * rng.normal(size=(3, ROWS))).round(2)
    x = pd.DataFrame(
        {
            name: pd.Series(cells if "float" in kind else cells.round()).astype(kind)
            for name, cells, kind in zip("abc", values, types, strict=True)
        }
    )
    return x, x.to_numpy(np.float32)


def noisy(own, rng):
    return np.where(rng.random(ROWS) < 0.2, rng.permutation(own), own)


def pytorch(rng, folder):
    (x, array), model = numbers(rng), torch.nn.Linear(3, 3)
    own = model(torch.tensor(array)).argmax(1).numpy()
    return x, noisy(own, rng), model, own


def keras(rng, folder):
    os.environ.setdefault("KERAS_BACKEND", "torch")
    library = pytest.importorskip("keras")
    library.utils.set_random_seed(int(rng.integers(99)))
    (x, array), one = numbers(rng), rng.random() < 0.5
    # Without a bias, a row of zeros would be a tie, which counts as an error.
    last = library.layers.Dense(
        *((1, "sigmoid") if one else (3, "softmax")), bias_initializer="random_normal"
    )
    model = library.Sequential([library.Input((3,)), last])
    scores = model.predict(array, verbose=0)
    own = (scores[:, 0] > 0.5).astype(int) if one else scores.argmax(1)
    return x, noisy(own, rng), model, own


def transformers(rng, folder):
    library = pytest.importorskip("transformers")
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "none",
        "na",
        "01",
        "1",
        "true",
        ",",
        '"',
    ]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = library.BertConfig(
        vocab_size=len(words),
        num_hidden_layers=1,
        initializer_range=1.0,
        id2label={0: "a", 1: "b"},
        **sizes,
    )
    tokenizer = library.BertTokenizer({word: at for at, word in enumerate(words)})
    network = library.BertForSequenceClassification(config).eval()
    model = library.pipeline("text-classification", network, tokenizer=tokenizer)
    cells = ["None", "NA", "01", "1", "TRUE", ",", '"'][: rng.choice([4, 7])]
    least = rng.choice([1, 2, 2])  # A cell that is only NA reads as a gap in a text file.
    texts = [" ".join(rng.choice(cells, rng.integers(least, 5))) for _ in range(ROWS)]
    own = np.array([answer["label"] for answer in model(texts, batch_size=ROWS)])
    x = pd.DataFrame({"text": pd.Series(texts, dtype=rng.choice(["str", "object", "category"]))})
    return x, noisy(own, rng), model, own


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "library", [scikit_learn, xgboost, lightgbm, onnx, pytorch, keras, transformers]
)
def test_the_count_is_that_of_the_models_own_predict(library, tmp_path, runs=8):
    counted = 0
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        x, y, model, own = library(rng, tmp_path)
        table = x.assign(label=y)
        assert genbound.holdout(table, model=model).errors == (own != y).sum(), seed
        suffix = rng.choice(list(WRITERS))
        WRITERS[suffix](table, path := tmp_path / f"{seed}{suffix}")
        try:
            errors = genbound.holdout(path, model=model).errors
        except InputError:
            continue
        assert errors == (own != y).sum(), (seed, suffix)
        counted += 1
    assert counted >= runs / 3
