"""The checks on rows refuse ordinary mistakes, and let honest data through."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.signal import lfilter
from sklearn import datasets
from sklearn.tree import DecisionTreeClassifier

import genbound
from benchmarks.evidence import HONEST, in_some_order, labelled, refusals
from genbound._base.notes import ask, asking, assumed, doubt, recomputing
from genbound._data.checks import check_counters, check_rows
from genbound._data.labels import check_spellings
from genbound._data.sample import open_groups, open_sample
from genbound._data.tables import FrameTable


def codes(check, *arguments, **options):
    with recomputing() as evidence:
        check(*arguments, **options)
    return {note.code for note in evidence}


def floats(n, seed=0, width=6):
    rng = np.random.default_rng(seed)
    return labelled(rng.normal(size=(n, width)), rng)


def patients(each):
    rows = floats(150).loc[np.repeat(range(150), each)].reset_index(names="patient_id")
    rows.iloc[:, 1:-1] += 0.01 * floats(len(rows), 1).iloc[:, :-1]
    return rows


def oversampled():
    rows = floats(1000).assign(label=np.arange(1000) < 60)
    return pd.concat([rows, rows[rows.label].sample(150, replace=True, random_state=0)])


def sensors():
    rows = floats(1500)
    rows.iloc[:, :-1] = lfilter([1], [1, -0.98], rows.iloc[:, :-1], axis=0)
    return rows.assign(time=range(1500))


def interpolated():
    rows = floats(400)
    x, rng = rows.to_numpy()[:, :-1], np.random.default_rng(0)
    ends, share = np.tile(np.arange(80), 4), rng.random((320, 1))
    nearest = np.linalg.norm(x[:80, None] - x[:80], axis=2).argsort(axis=1)[:, 1]
    return pd.concat(
        [rows, labelled(share * x[ends] + (1 - share) * x[nearest[ends]], rng)], ignore_index=True
    )


def jittered():
    rows = pd.concat([floats(150, width=20)] * 4, ignore_index=True)
    rows.iloc[:, :-1] += 0.1 * floats(600, 1, width=20).iloc[:, :-1]
    return rows


def windows():
    series = np.lib.stride_tricks.sliding_window_view(floats(900).x0, 8)
    return labelled(series, np.random.default_rng(0)).sample(300, random_state=0)


MISTAKES = {
    "windows": (windows, "dependent-rows"),
    "interpolated": (interpolated, "dependent-rows"),
    "jittered": (jittered, "dependent-rows"),
    "resampled": (
        lambda: floats(100).round().iloc[:, 4:].sample(900, replace=True, random_state=0),
        "copied-rows",
    ),
    "unusual id": (
        lambda: floats(600).assign(SUBJID=np.arange(600) % 60, label=np.arange(600) % 2),
        "repeated-ids",
    ),
    "label left in": (
        lambda: floats(200).assign(label_code=lambda x: 1 - x.label),
        "label-among-features",
    ),
    "joined": (lambda: pd.concat([floats(60)] * 5), "copied-rows"),
    "bootstrapped": (
        lambda: floats(300).sample(frac=1, replace=True, random_state=0),
        "copied-rows",
    ),
    "oversampled": (oversampled, "copied-rows"),
    "renumbered": (lambda: oversampled().assign(id=range(1150)), "copied-rows"),
    "ids": (lambda: floats(400).assign(userId=np.arange(400) // 4), "repeated-ids"),
    "names": (
        lambda: floats(400).assign(customer_name=[f"Ann {i % 100}" for i in range(400)]),
        "repeated-ids",
    ),
    "sensors": (sensors, "dependent-rows"),
    "no id": (lambda: patients(4).drop(columns="patient_id"), "dependent-rows"),
    "shuffled": (
        lambda: patients(5).drop(columns="patient_id").sample(frac=1, random_state=0),
        "dependent-rows",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_rows_that_are_not_independent_are_refused(mistake):
    make, code = MISTAKES[mistake]
    assert codes(check_rows, open_sample(make())) == {code}


def test_groups_settle_it_unless_the_training_data_shares_them_or_cannot_show_it():
    def found(rows, train):
        groups = open_groups("patient_id", FrameTable(rows, "rows"), len(rows))
        sample = open_sample(rows, aside=["patient_id"])
        return codes(check_rows, sample, groups=groups, train=open_sample(train))

    rows = patients(4)
    assert found(rows[:300], rows[300:]) == set()
    assert "shared-groups" in found(rows[:302], rows[302:])
    assert found(rows[:300], rows[300:].drop(columns="patient_id")) == {"groups-not-compared"}


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x.round(4), np.float32, sparse.csr_array, pd.DataFrame]
)
def test_training_rows_are_found_in_any_form(form):
    x, y = floats(800).to_numpy()[:, :-1], np.arange(800) % 2
    train = open_sample((x[:600], y[:600]))
    assert codes(check_rows, open_sample((form(x[450:]), y[450:])), train=train) == {
        "copied-from-train"
    }
    assert codes(check_rows, open_sample((form(x[600:]), y[600:])), train=train) == set()


def test_training_rows_are_found_whatever_the_types_of_their_columns():
    rows = floats(300).assign(code=np.arange(300) % 7, day=pd.date_range("2020", periods=300))
    saved = rows.assign(day=rows.day.dt.strftime("%d/%m/%Y"))
    train = open_sample(rows.astype({"code": "category"}))
    assert codes(check_rows, open_sample(saved[:100]), train=train) == {"copied-from-train"}


def test_training_rows_are_found_when_rescaled_respelt_or_few():
    def found(rows, train):
        return codes(check_rows, open_sample(rows), train=open_sample(train))

    train = floats(800)
    assert found(train[:300].assign(x0=np.exp(train.x0)), train) == {"copied-from-train"}
    assert found(train[:300] * ([50] * 6 + [1]), train) == {"train-not-compared"}
    marked = train[:300].assign(split="test"), train.assign(split="train")
    assert found(*marked) == {"copied-from-train"}
    few = pd.concat([floats(360, 1), train[:40].round(5)], ignore_index=True)
    assert found(few, train) == {"copied-from-train"}
    texts, y = [f"review {at} was good" for at in range(300)], np.arange(300) % 2
    assert found(([f"{x.capitalize()}. " for x in texts], y), (texts, y)) == {"copied-from-train"}


def test_a_file_of_predictions_that_was_appended_to_itself():
    def found(rows):
        return codes(check_rows, FrameTable(rows, "rows"), label="label", answers=["answer"])

    rows = floats(300).eval("answer = x0 > 0")[["label", "answer"]]
    assert found(pd.concat([rows] * 3, ignore_index=True)) == {"copied-rows"}
    assert found(rows) == found(pd.DataFrame({"label": [0, 1] * 450, "answer": 1})) == set()


def test_an_id_is_seen_where_the_model_does_not_get_it():
    rows = floats(400).assign(patient_id=np.arange(400) % 50)
    nested = floats(400).assign(meta=[{"patient_id": at % 50} for at in range(400)])
    for sample in (
        open_sample(rows, {"drop": "patient_id"}),
        open_sample(rows.set_index("patient_id")),
        open_sample((rows.set_index("patient_id").drop(columns="label"), rows.label)),
        open_sample(nested, {"drop": "meta"}),
    ):
        assert codes(check_rows, sample) == {"repeated-ids"}


def test_a_few_rows_of_a_rare_class_that_were_oversampled():
    rows = floats(1000).assign(label=np.arange(1000) < 6)
    rows = pd.concat([rows, rows[:6].sample(40, replace=True, random_state=0)], ignore_index=True)
    assert codes(check_rows, open_sample(rows)) == {"copied-rows"}


def test_training_rows_are_found_behind_random_transforms():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, at):
            return torch.randn(4), at % 2

    rows = Noisy()
    train, new, leaky = (
        open_sample(torch.utils.data.Subset(rows, range(at, at + 90)), name=f"from {at}")
        for at in (0, 100, 80)
    )
    assert codes(check_rows, new, train=train) == set()
    assert codes(check_rows, leaky, train=train) == {"copied-from-train"}


def test_an_array_that_still_holds_the_label():
    rows = floats(200)
    assert codes(check_rows, open_sample((rows.to_numpy(), rows.label))) == {"label-among-features"}


def test_unlabelled_rows_may_be_sorted_by_class_but_not_dependent():
    rng = np.random.default_rng(0)
    train, new = (HONEST["many classes"](rng, 700) for _ in range(2))
    assert refusals(train, new.sort_values("label")) == set()
    pool = open_sample(patients(6).iloc[:, 1:-1] + 0.001, labelled=False)
    assert "dependent-rows" in codes(check_rows, pool, train=open_sample(floats(500, 3)))


def test_a_column_that_nobody_asked_for_need_not_be_readable(tmp_path):
    (path := tmp_path / "p.csv").write_text("label;p;size\n" + "0;0;1.234\n1;1;2.500\n" * 30)
    assert genbound.holdout(path, prediction="p").n == 60


def test_a_model_that_reads_the_row_numbers_of_a_sorted_file():
    def found(rows):
        sample = open_sample(rows.reset_index(drop=True).reset_index().sample(400, random_state=0))
        return codes(check_rows, sample, inputs=["index", "x0"], held_out=True)

    assert found(floats(600).sort_values("label")) == {"telling-counter"}
    assert found(floats(600)) == set()


def test_a_feature_that_numbers_the_rows_of_a_sorted_file():
    for column in ({"visit": range(200)}, {"PassengerId": range(0, 600, 3)}):
        in_order = floats(200).sort_values("label").assign(**column)
        assert codes(check_counters, open_sample(in_order)) == {"telling-counter"}
        assert codes(check_counters, open_sample(floats(200).assign(**column))) == set()


def test_training_and_test_data_that_were_swapped():
    train, test = floats(600), floats(300, 1)
    model = DecisionTreeClassifier(random_state=0).fit(train.drop(columns="label"), train.label)
    assert genbound.holdout(test, model=model, train=train).value > 0.5
    assert genbound.holdout(test, model=model, train=train.drop(columns="label")).value > 0.5
    with pytest.raises(genbound.InputError, match="swapped-samples"):
        genbound.holdout(train, model=model, train=test)


def test_predictions_are_compared_by_id_or_refused():
    def found(rows, train):
        rows, train = FrameTable(rows, "rows"), FrameTable(train, "train")
        return codes(check_rows, rows, train=train, label="label", answers=["answer"])

    train = floats(200).assign(id=range(1000, 1200))
    rows = pd.DataFrame({"id": range(1190, 1290), "label": 0, "answer": 1})
    assert found(rows, train) == {"copied-from-train"}
    assert found(rows[10:], train) == set()
    assert found(rows.drop(columns="id"), train) == {"train-not-compared"}


def test_held_out_rows_may_not_be_marked_as_training_rows():
    rows = floats(100).assign(Split=["Train"] * 20 + ["test"] * 80)
    assert codes(check_rows, open_sample(rows), held_out=True) == {"copied-from-train"}
    assert codes(check_rows, open_sample(rows[20:]), held_out=True) == set()
    assert codes(check_rows, open_sample(rows)) == set()


def test_unlabelled_rows_must_be_like_the_training_rows():
    def found(rows):
        pool = open_sample(rows, labelled=False)
        return codes(check_rows, pool, train=open_sample(train), like_train=True)

    train, new = floats(500).assign(sex="F"), floats(500, 1).assign(sex="F").drop(columns="label")
    assert found(new) == set()
    assert found(new.assign(x3=new.x3 * 10)) == found(new.assign(sex="f")) == {"unlike-rows"}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_rows_pass_in_any_order(kind):
    rng = np.random.default_rng(1)
    for n in (80, 700):
        assert refusals(*(in_some_order(HONEST[kind](rng, n), rng) for _ in range(2))) == set()


@pytest.mark.parametrize("name", ["digits", "iris", "wine", "breast_cancer"])
def test_classic_data_sets_pass_as_they_are_stored(name):
    data = getattr(datasets, f"load_{name}")(return_X_y=True)
    assert codes(check_rows, open_sample(data)) == set()


@pytest.mark.parametrize(
    ("values", "refused"),
    [
        (["bad", "Bad", "good"], True),
        (["True", "1", "0"], True),
        (["not spam", "not_spam"], True),
        ([">50K", ">50K."], True),
        (["-1", "1", "1.5", "15", "A+", "A-"], False),
        (list("abcdefgABCDEFG"), False),
    ],
)
def test_two_spellings_of_one_value(values, refused):
    assert bool(codes(check_spellings, values, "y")) == refused


def test_all_questions_are_asked_at_once_and_only_evidence_can_be_assumed():
    with pytest.raises(genbound.InputError, match=r"(?s)2 things.*Which.*assume='b'"), asking("a"):
        ask("Which?")
        doubt("a", "A.")
        doubt("b", "B.")
    with asking("a"):
        doubt("a", "A.", "The cell 'x' is never stored.")
        assert [(note.code, note.message) for note in assumed()] == [("a", "A.")]
