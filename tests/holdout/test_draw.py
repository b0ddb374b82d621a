"""Drawing the rows to label, and recognising the draw afterwards."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

import genbound
from genbound._data.sample import table_of
from genbound._holdout.draw import recognise_draw, unescaped


@pytest.fixture
def rows():
    new, old = np.random.default_rng(0).choice(["a", "b", "c"], (2, 200), p=[0.8, 0.1, 0.1])
    return pd.DataFrame({"id": [f"{at:04}" for at in range(200)], "new": new, "old": old})


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def filled(path):
    frame = read(path)
    return frame.assign(label=frame.label.mask(frame.to_label == "yes", "a"))


def recognised(frame, paired=False):
    differ = (frame.new != frame.old).to_numpy() if paired else None
    return recognise_draw(table_of(frame), (frame.label != "").to_numpy(), differ)


def test_a_larger_budget_extends_the_draw_whatever_the_order_of_the_rows(cli, rows, tmp_path):
    rows.to_csv(tmp_path / "rows.csv", index=False)
    run = cli("plan", tmp_path / "rows.csv", "--budget", 50, "--out", tmp_path / "50.csv")
    assert run.status == 0 and run.out.startswith("Label the first 50 rows")
    genbound.plan(rows[::-1], budget=80, out=tmp_path / "80.csv")
    small, large = read(tmp_path / "50.csv"), read(tmp_path / "80.csv")
    assert list(small.id) == list(large.id) and sorted(small.id) == list(rows.id)
    assert list(small.to_label) == ["yes"] * 50 + ["no"] * 150
    assert 75 < small.id[:50].astype(int).mean() < 125


def test_the_draw_survives_a_spreadsheet_that_sorts_and_retypes(rows, tmp_path):
    genbound.plan(rows, budget=50, out=tmp_path / "draw.csv")
    frame = filled(tmp_path / "draw.csv").astype({"id": int}).sort_values("new")
    frame.to_excel(tmp_path / "back.xlsx", index=False)
    draw = recognise_draw(table_of(tmp_path / "back.xlsx"), (frame.label != "").to_numpy())
    assert (draw.budget, draw.fixed_size, draw.among_differing) == (50, True, False)
    assert recognised(frame[frame.label != ""]).fixed_size
    assert recognised(frame.drop(columns="genbound_draw")) is None


def test_more_or_fewer_labels_than_the_budget_are_no_fixed_size(rows, tmp_path):
    genbound.plan(rows, budget=50, out=tmp_path / "draw.csv")
    frame = filled(tmp_path / "draw.csv")
    for count in (49, 51, 200):
        assert not recognised(frame.assign(label=["a"] * count + [""] * (200 - count))).fixed_size
    assert genbound.plan(frame[::-1], budget=80, out=tmp_path / "more.csv").extended
    assert list(read(tmp_path / "more.csv").label) == list(frame.label)
    assert not recognised(filled(tmp_path / "more.csv")).fixed_size
    elsewhere = frame.rename(columns={"label": "human"})
    with pytest.raises(genbound.InputError, match="Name its column of labels"):
        genbound.plan(elsewhere, budget=80, out=tmp_path / "other.csv")
    assert genbound.plan(elsewhere.assign(label=""), budget=80, out=tmp_path / "other.csv").extended


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.assign(label=x.label.mask(x.index == 7, "")), "Skipping rows"),
        (lambda x: x.assign(label=x.label.mask(x.index == 99, "a")), "Skipping rows"),
        (lambda x: x.assign(label=""), "no label yet"),
        (lambda x: x.drop(index=120), "removed or repeated"),
        (lambda x: x[:50].drop(index=7), "removed or repeated"),
        (lambda x: pd.concat([x[:199], x[:1]]), "removed or repeated"),
        (lambda x: pd.concat([x, x[:1].assign(genbound_draw="")]), "add no rows"),
    ],
)
def test_labels_or_rows_that_are_not_the_draws_are_refused(rows, tmp_path, change, words):
    genbound.plan(rows, budget=50, out=tmp_path / "draw.csv")
    with pytest.raises(genbound.InputError, match=words):
        recognised(change(filled(tmp_path / "draw.csv")))


def test_a_draw_where_two_models_differ_serves_only_those_two(rows, tmp_path):
    plan = genbound.plan(rows, budget=30, prediction="new", against="old", out=tmp_path / "d.csv")
    frame = filled(tmp_path / "d.csv")
    assert plan.differing == (rows.new != rows.old).sum() and (frame.new != frame.old)[:30].all()
    assert recognised(frame, paired=True).among_differing
    with pytest.raises(genbound.InputError, match="can only compare those two"):
        genbound.holdout(frame, prediction="new")
    with pytest.raises(genbound.InputError, match="same two models"):
        recognised(frame.assign(old="b"), paired=True)
    with pytest.raises(genbound.InputError, match="removed or repeated"):
        recognised(frame[:30], paired=True)


def test_text_stays_text(tmp_path):
    formulas, plain = (
        ["=1+1", " @SUM(A1)", "-2+3", "+A1", "'=x"],
        ["-1.5e-3", "+", "é", "007", "NA"],
    )
    rows = pd.DataFrame({"=note": formulas + plain})
    assert genbound.plan(rows, budget=3, out=tmp_path / "a.csv").escaped == 6
    assert set(read(tmp_path / "a.csv")["'=note"]) == {*("'" + x for x in formulas), *plain}
    assert set(unescaped(table_of(tmp_path / "a.csv")).written("=note")) == {*formulas, *plain}
    genbound.plan(tmp_path / "a.csv", budget=3, out=tmp_path / "a.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"]
    assert {(x.value, x.data_type) for x in cells} == {
        (x, "s") for x in ["=note", *formulas, *plain]
    }


def test_a_logs_nested_values_keep_their_paths(tmp_path):
    log = [{"id": at, "scores": {"judge": {"value": at % 2}}, "tags": ["é"]} for at in range(9)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, log)))
    genbound.plan(tmp_path / "log.jsonl", budget=3, out=tmp_path / "a.csv")
    drawn = pd.read_csv(tmp_path / "a.csv")
    assert (drawn["scores.judge.value"] == drawn.id % 2).all() and set(drawn.tags) == {'["é"]'}


def test_labels_are_never_overwritten_or_left_outside_the_draw(rows, tmp_path):
    path = tmp_path / "draw.csv"
    genbound.plan(rows, budget=50, out=path)
    filled(path).to_csv(path, index=False)
    with pytest.raises(genbound.InputError, match="may hold labels"):
        genbound.plan(rows, budget=80, out=path)
    with pytest.raises(genbound.InputError, match="already has labels"):
        genbound.plan(path, budget=20, out=tmp_path / "less.csv")
    assert (read(path).label != "").sum() == 50
