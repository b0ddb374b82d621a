"""Over random column types and file formats, the count is the library's own, or there is none."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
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
ROWS = 120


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", [scikit_learn, xgboost, lightgbm, onnx])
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
