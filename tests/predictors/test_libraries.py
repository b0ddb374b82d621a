"""Models from other libraries, on tables with text, categories and gaps, and on sentences."""

import json
import os

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from skl2onnx import to_onnx
from sklearn import ensemble
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch.utils.data import DataLoader

import genbound
from genbound import InputError
from tests.predictors.test_own_counts import answers


@pytest.fixture
def loans():
    rng, n = np.random.default_rng(0), 400
    frame = pd.DataFrame(
        {
            "home town": rng.choice(["Oslo", "Bonn", "Lyon", "Graz"], n),
            "branch": rng.choice([30, 10, 20], n),
            "income": np.where(rng.random(n) < 0.1, np.nan, rng.normal(size=n).round(3)),
        }
    )
    risk = frame["home town"].isin(["Oslo", "Bonn"]) ^ (frame.branch == 20) ^ frame.income.isna()
    return frame, (risk ^ (rng.random(n) < 0.1)).astype(int)


def errors(model, data, **options):
    return genbound.analyze(model, holdout=data, **options).holdout.errors


def one_hot_boosting():
    text = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    columns = make_column_selector(dtype_exclude="number")
    return make_pipeline(
        make_column_transformer((text, columns), remainder="passthrough"),
        ensemble.HistGradientBoostingClassifier(max_iter=20, random_state=0),
    )


def test_a_pipeline_on_adult_from_a_frame_and_from_the_command_line(shared, tmp_path, cli):
    train, test = (pd.read_csv(shared / f"data/adult_{part}.csv") for part in ("train", "test"))
    model = one_hot_boosting().fit(train.drop(columns="income")[:3000], train.income[:3000])
    own = (model.predict(test) != test.income).sum()
    assert errors(model, test, label="income") == own
    joblib.dump(model, tmp_path / "m.joblib")
    flags = "--label", "income", "--trust", "--json", "-"
    run = cli("analyze", tmp_path / "m.joblib", "--holdout", shared / "data/adult_test.csv", *flags)
    assert (json.loads(run.out)["holdout"]["errors"], json.loads(run.out)["label"]) == (
        own,
        "income",
    )


def test_columns_are_matched_by_name(loans):
    x, y = loans
    plain = one_hot_boosting().fit(x, y)
    numbers = x[["branch", "income"]].fillna(0)
    passing = Pipeline([("first", "passthrough"), ("last", LogisticRegression())]).fit(numbers, y)
    for model, rows in ((plain, x), (passing, numbers)):
        table = rows.iloc[:, ::-1].assign(label=y, remark=1)
        report = genbound.analyze(model, table, table, assume="copied-from-train")
        assert report.holdout.errors == report.train.errors == (model.predict(rows) != y).sum()
        assert "'remark'" in report.warnings[0].message
        assert ("vc" in report.bounds) == (model is passing)
        with pytest.raises(InputError, match="lacks 'income'"):
            errors(model, table.drop(columns="income"))


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosters_get_their_own_categories_back_from_a_csv_file(library, bare, loans, tmp_path):
    (x, y), package = loans, pytest.importorskip(library)
    typed = x.astype({"home town": "category", "branch": "category"})
    if library == "xgboost":
        model = package.XGBClassifier(n_estimators=8, enable_categorical=True, n_jobs=1)
    else:
        model = package.LGBMClassifier(n_estimators=8, verbose=-1, n_jobs=1, min_data_per_group=5)
    model.fit(typed, y)
    some = (x["home town"] != "Bonn") & (x.branch != 10)  # So that the codes would shift.
    own = (model.predict(typed[some]) != y[some]).sum()
    assert own < some.sum() / 4
    if bare:
        model = model.get_booster() if library == "xgboost" else model.booster_
    x[some].assign(label=y).to_csv(tmp_path / "loans.csv", index=False)
    assert errors(model, tmp_path / "loans.csv") == errors(model, (typed[some], y[some])) == own


SENTENCES = ["a good film", "a bad film", "good", "not good at all", "bad bad", "a film"] * 5
MOODS = [1, 0, 1, 0, 0, 1] * 4 + [0] * 6


def test_a_text_pipeline_reads_sentences_in_any_holder():
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(SENTENCES, MOODS)
    table = pd.DataFrame({"sentence": SENTENCES, "label": MOODS})
    for data in ((SENTENCES, MOODS), table, (table.sentence, table.label)):
        for called in (model, model.predict):
            assert errors(called, data) == (model.predict(SENTENCES) != MOODS).sum()


def test_transformers_with_dictionaries_and_as_a_pipeline():
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(words)})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=9,
        intermediate_size=8,
        initializer_range=1.0,
        id2label={0: "SAD", 1: "GLAD"},
        **sizes,
    )
    model = transformers.BertForSequenceClassification(config).eval()
    encoded = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    model.classifier.bias.data[1] -= model(**encoded).logits.diff().mean().item()
    guesses = model(**encoded).logits.argmax(1).numpy()
    own = (guesses != MOODS).sum()
    assert 0 < guesses.mean() < 1
    rows = [{**tokenizer(text), "labels": y} for text, y in zip(SENTENCES, MOODS, strict=True)]
    padded = DataLoader(rows, 4, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    assert errors(model, padded) == errors(model, (encoded, MOODS)) == own
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer)
    for labels in (MOODS, np.array(["SAD", "GLAD"])[MOODS]):
        assert errors(pipeline, pd.DataFrame({"sentence": SENTENCES, "label": labels})) == own
    with pytest.raises(InputError, match=r"transformers\.pipeline"):
        errors(model, (SENTENCES, MOODS))
    extras = {**encoded, "idx": torch.arange(30), "sentence": SENTENCES}
    assert errors(model, (extras, MOODS)) == own
    config.id2label = {0: "crane", 1: "crane"}
    assert errors(pipeline, (SENTENCES, MOODS)) == own and config.id2label[1] == "crane"
    long = ([*SENTENCES, "bad " * 600], [*MOODS, 0])
    with pytest.raises(InputError, match=r"row 30 .* too long"):
        genbound.holdout(long, model=pipeline)
    cut = pipeline.model(
        **tokenizer(long[0][-1], truncation=True, max_length=512, return_tensors="pt")
    )
    found = answers(pipeline, long, "truncated-texts")
    assert found.guesses[-1] == cut.logits.argmax()


def test_a_lightning_module_gets_a_dictionary_as_its_forward_asks():
    lightning = pytest.importorskip("pytorch_lightning")
    rows, y = {"ids": torch.randint(9, (40, 3)), "mask": torch.rand(40, 3)}, np.arange(40) % 2

    class Keywords(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.table, self.dropout = torch.nn.Embedding(9, 2), torch.nn.Dropout()

        def forward(self, mask, ids):
            return self.dropout(self.table(ids) * mask[..., None]).sum(1)

    class Whole(Keywords):
        def forward(self, batch):
            return super().forward(**batch)

    for model in (Keywords(), Whole()):
        found = answers(model, (rows, y))
        assert np.array_equal(found.guesses, Keywords.forward(model.eval(), **rows).argmax(1))


def test_the_one_output_of_a_dense_keras_layer_is_a_logit():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    x, y = torch.rand(50, 3).numpy() - 0.5, np.arange(50) % 2
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    guesses = model.predict(x, verbose=0)[:, 0] > 0
    assert errors(model, (x, y)) == (guesses != y).sum()


@pytest.mark.parametrize(
    "outer",
    [
        OneVsRestClassifier,
        lambda inner: ensemble.VotingClassifier(
            [("a", inner)], voting="soft", flatten_transform=False
        ),
        lambda inner: ensemble.StackingClassifier([("a", inner)], cv=2),
        lambda inner: ensemble.BaggingClassifier(inner, 2, random_state=0),
    ],
)
def test_an_exported_ensemble_has_the_outer_models_classes(outer, tmp_path):
    y = np.arange(90) % 3
    x = (np.random.default_rng(0).normal(size=(90, 3)) + np.eye(3)[y]).astype("f4")
    model = outer(LogisticRegression()).fit(x, 10 * y + 5)
    (tmp_path / "m.onnx").write_bytes(to_onnx(model, x[:1]).SerializeToString())
    assert errors(tmp_path / "m.onnx", (x, 10 * y + 5)) == (model.predict(x) != 10 * y + 5).sum()


def test_an_exported_pipeline_takes_a_table_by_its_inputs_names(loans, tmp_path):
    x, y = loans
    x = x.rename(columns={"home town": "town"}).fillna(0).astype({"town": object, "income": "f4"})
    encode = make_column_transformer((OneHotEncoder(), ["town", "branch"]), remainder="passthrough")
    model = make_pipeline(encode, LogisticRegression()).fit(x, y)
    (tmp_path / "m.onnx").write_bytes(to_onnx(model, x[:1]).SerializeToString())
    table = x.iloc[:, ::-1].assign(label=y)
    assert errors(tmp_path / "m.onnx", table) == (model.predict(x) != y).sum()
