"""Logs of evaluations, second files, and samples in which few rows have labels."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta

import genbound
from genbound import InputError, holdout, verify


def test_lm_evaluation_harness_logs_are_joined_by_their_ids(cli, tmp_path):
    def log(name, right, order):
        rows = [
            {"doc_id": i, "filter": kind, "exact_match": float(i < right and kind == "strict")}
            for kind in ("strict", "flexible")
            for i in order
        ]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / name

    new, old = log("new.jsonl", 80, range(100)), log("old.jsonl", 60, range(99, -1, -1))
    flags = ["holdout", new, "--value", "exact_match", "--json", "-"]
    assert "--group" in cli(*flags).err
    assert "--where filter=" in cli(*flags, "--group", "doc_id").err
    flags += ["--where", "filter=strict"]
    assert json.loads(cli(*flags).out)["value"] == pytest.approx(beta.ppf(0.05, 80, 21), rel=1e-4)
    run = cli(*flags, "--against", old, "--id", "doc_id", "--out", tmp_path / "r")
    assert json.loads(run.out)["guarantees"][0]["estimate"] == pytest.approx(0.2)
    assert verify(tmp_path / "r", holdout=new, against=old)
    short = log("short.jsonl", 60, range(99))
    assert "no row with this 'doc_id'" in cli(*flags, "--against", short, "--id", "doc_id").err


@pytest.mark.parametrize("name", ["question", "Prompt", "doc.problem"])
def test_tries_are_known_by_their_question_alone(name, tmp_path):
    rng = np.random.default_rng(0)

    def log(asked):
        right = rng.random(len(asked)) < 0.8
        return pd.DataFrame({name: [f"What is the square of {i}?" for i in asked], "right": right})

    tries = log(rng.permutation(np.repeat(range(100), rng.integers(2, 7, 100))))
    with pytest.raises(InputError, match=r"only 100 different questions.*group="):
        holdout(tries, value="right")
    assert holdout(tries, value="right", group=name).groups == 100
    [warning] = genbound.plan(tries, budget=50, out=tmp_path / "some.csv").warnings
    assert warning.code == "repeated-ids"

    # In real traffic a few questions are popular, and the rows are independent all the same.
    traffic = log(np.where(rng.random(500) < 0.2, rng.zipf(2, 500), rng.integers(10**6, size=500)))
    assert traffic[name].nunique() < 450 and holdout(traffic, value="right").n == 500
    assert not genbound.plan(traffic, budget=50, out=tmp_path / "other.csv").warnings


def test_questions_may_be_chats_and_categories_are_no_questions(tmp_path):
    rng, numbers = np.random.default_rng(0), np.arange(500)
    log = pd.DataFrame({"right": rng.random(500) < 0.8})
    chats = [[{"role": "user", "content": f"What is the square of {i}?"}] for i in numbers]
    with pytest.raises(InputError, match="only 100 different questions"):
        holdout(log.assign(prompt=chats[:100] * 5), value="right")
    honest = [
        {"input": ["Plain text comes before the chats.", *chats[1:]]},
        {"input": [bytes([255, i // 256, i % 256]) for i in numbers]},
        {"email": rng.integers(30, size=500)},
        {"input": rng.normal(size=500).round(1)},
        {"problem": rng.choice([f"fault {i}" for i in range(25)], 500)},
        {"instruction": [f"Do the task with number {i % 30}." for i in numbers], "input": numbers},
    ]
    for columns in honest:
        assert holdout(log.assign(**columns), value="right").n == 500
    with pytest.raises(InputError, match="raw bytes"):
        genbound.plan(log.assign(**honest[1]), budget=9, out=tmp_path / "a.csv")


def test_repeated_tries_are_never_taken_for_independent(tmp_path):
    tries = [(i, epoch) for i in range(50) for epoch in (1, 2, 3)]
    inspect = [
        {"id": i, "epoch": epoch, "scores": {"match": {"value": "CI"[i % 5 == 0]}}}
        for i, epoch in tries
    ]
    promptfoo = [
        {"testIdx": at, "prompt": {"raw": f"Add {i}"}, "success": i % 5 != 0}
        for at, (i, _) in enumerate(tries)
    ]
    logs = {
        ("scores.match.value", "id"): {"eval": {}, "samples": inspect},
        ("success", "prompt.raw"): {"results": {"results": promptfoo}},
        ("ok", "task"): [{"task": f"t{i}", "trial": j, "ok": i % 5 != 0} for i, j in tries],
    }
    for (value, group), log in logs.items():
        (path := tmp_path / "log.json").write_text(json.dumps(log))
        with pytest.raises(InputError, match="group="):
            holdout(path, value=value)
        result = holdout(path, value=value, group=group)
        assert result.value == pytest.approx(beta.ppf(0.05, 40, 11), rel=1e-4)


def test_two_models_in_one_file_are_compared_question_by_question(shared):
    path = shared / "data/evaluations/gpqa/gpqa_diamond_scores.csv"
    means = pd.read_csv(path).groupby("model_id").score.mean()
    first, second = (f"model_id={name}" for name in means.index)
    asked = {"value": "score", "where": first, "against": second, "id": "item_id"}
    (only,) = holdout(path, group="item_id", **asked).guarantees
    assert (only.n, only.estimate) == (198, pytest.approx(means.iloc[0] - means.iloc[1]))
    with pytest.raises(InputError, match="group="):
        holdout(path, **asked | {"id": ["item_id", "epoch"]})


def test_answers_in_a_second_file(tmp_path):
    truth = pd.DataFrame({"case": [f"c{i}" for i in range(60)], "label": np.arange(60) % 2})
    answers = truth.assign(guess=truth.label ^ (np.arange(60) < 9))[::-1]
    answers[["case", "guess"]].to_csv(path := tmp_path / "a.csv", index=False)
    assert holdout(truth, prediction=path, id="case", out=tmp_path / "r").errors == 9
    assert verify(tmp_path / "r", holdout=truth, prediction=path)
    with pytest.raises(InputError, match="answer_column="):
        holdout(truth, prediction=answers, id="case")
    assert holdout(truth, prediction=answers, id="case", answer_column="guess").errors == 9
    assert holdout(truth, prediction=path, id="case", where={"case": "c3"}).errors == 1


def test_values_outside_their_range_are_refused():
    table = pd.DataFrame({"stars": np.arange(200) % 5 + 1})
    with pytest.raises(InputError, match=r"row 1 .*outside the range"):
        holdout(table, value="stars")
    assert 2.8 < holdout(table, value="stars", range=(1, 5)).value < 3


@pytest.fixture
def rivals():
    rng = np.random.default_rng(0)
    y = rng.choice(list("abc"), 3000)
    new = np.where(rng.random(3000) < 0.9, y, rng.choice(list("abc"), 3000))
    old = np.where(rng.random(3000) < 0.9, new, rng.choice(list("abc"), 3000))
    return pd.DataFrame({"id": np.arange(3000), "new": new, "old": old, "label": y})


def test_labels_only_where_two_models_differ_give_the_same_bound(rivals):
    few = rivals.assign(label=rivals.label.where(rivals.new != rivals.old))
    every = holdout(rivals, prediction="new", against="old").guarantees
    assert holdout(few, prediction="new", against="old").guarantees == every
    models = {"model": lambda rows: rows["new"], "against": lambda rows: rows["old"]}
    assert holdout(few, **models).guarantees == every
    with pytest.raises(InputError, match="no other metric"):
        holdout(few, prediction="new", against="old", metrics="error", assume="random-labels")
    with pytest.raises(InputError, match="every row needs its label"):
        holdout(few, prediction="new", against="old", shares="a=0.5,b=0.3,c=0.2")
    for picked in ({"by": "label"}, {"by": few.label.str.upper()}, {"where": "label=a"}):
        with pytest.raises(InputError, match="which rows were labelled"):
            holdout(few, label="label", classes="a,b,c", prediction="new", against="old", **picked)


def filled(path, rivals):
    table = pd.read_csv(path)
    labels = rivals.set_index("id").label[table.id].to_numpy()
    table.assign(label=np.where(table.to_label == "yes", labels, None)).to_csv(path, index=False)
    return path


def test_the_number_of_differing_rows_never_chooses_the_inequality(rivals, tmp_path):
    pair, differing = {"prediction": "new", "against": "old"}, (rivals.new != rivals.old).sum()
    for budget in (differing - 1, differing, 1000):
        out = tmp_path / f"{budget}.csv"
        genbound.plan(rivals.drop(columns="label"), budget=budget, out=out, **pair)
        [found] = holdout(filled(out, rivals), **pair).guarantees
        assert (found.bound, found.n) == ("sampled-difference", min(budget, differing))
    apart = rivals[rivals.new != rivals.old]
    for budget in (50, len(apart)):
        out = tmp_path / f"apart{budget}.csv"
        genbound.plan(apart.drop(columns="label"), budget=budget, out=out, **pair)
        found = holdout(filled(out, rivals), assume="weak-rival", **pair).guarantees[0]
        assert found.bound == "sampled-difference"


@pytest.mark.parametrize("against", [None, "old"])
def test_a_draw_of_plans_is_recognised_and_a_larger_one_is_a_second_look(rivals, tmp_path, against):
    pair = {"prediction": "new", "against": against}
    drawn = pair if against else {}
    genbound.plan(rivals.drop(columns="label"), budget=100, out=tmp_path / "a.csv", **drawn)
    result = holdout(filled(tmp_path / "a.csv", rivals), out=tmp_path / "r", **pair)
    truth = holdout(rivals, **pair).guarantees[0].estimate
    assert result.labelled == result.guarantees[0].n == 100 and truth < result.value < truth + 0.1
    assert verify(tmp_path / "r", holdout=tmp_path / "a.csv")
    with pytest.raises(InputError, match="which rows were labelled"):
        holdout(tmp_path / "a.csv", where="to_label=yes", **pair)
    genbound.plan(tmp_path / "a.csv", budget=150, out=tmp_path / "b.csv", **drawn)
    with pytest.raises(InputError, match="sequential=True"):
        holdout(filled(tmp_path / "b.csv", rivals), **pair)
    assert holdout(tmp_path / "b.csv", sequential=True, **pair).guarantees[0].n == 150


def test_a_judge_narrows_the_bound_if_the_labels_are_random(rivals, tmp_path):
    verdicts = rivals.label.where(np.arange(3000) % 50 > 0, "unparsed")
    table = rivals.assign(label=rivals.label[:300], verdict=verdicts)
    asked = {"prediction": "old", "judge": "verdict"}
    with pytest.raises(InputError, match="assume='random-labels'"):
        holdout(table, **asked)
    result = holdout(table, assume="random-labels", out=tmp_path, **asked)
    (own,), (alone,) = result.guarantees, result.judge.labels_alone
    assert alone == holdout(rivals[:300], prediction="old").guarantees[0]
    assert own.value - own.estimate < alone.value - alone.estimate
    assert result.judge.agreement == 0.98 and verify(tmp_path, holdout=table)


def test_more_of_the_same_rows_are_a_second_look(rivals, tmp_path):
    holdout(rivals[:500], prediction="new", out=tmp_path)
    with pytest.raises(InputError, match="sequential=True"):
        holdout(rivals[:900], prediction="new", out=tmp_path)
    assert holdout(rivals[1000:2000], prediction="new", out=tmp_path).n == 1000
    assert holdout(rivals[1000:], prediction="new", sequential=True, out=tmp_path).sequential
    holdout(errors=3, samples=100, out=tmp_path)
    with pytest.raises(InputError, match="second-look"):
        holdout(errors=4, samples=200, out=tmp_path)


def test_sequential_subgroups_keep_their_shares_before_they_have_rows(rivals):
    asked = {"prediction": "new", "by": "old", "subgroups": "a,b,z", "sequential": True}
    early, late = (holdout(rivals[:n], **asked).guarantees for n in (20, 3000))
    assert [(g.subset, g.delta) for g in early] == [(g.subset, g.delta) for g in late]
    counts = holdout(errors=int((rivals.new != rivals.label).sum()), samples=3000, sequential=True)
    assert counts.value == holdout(rivals, prediction="new", sequential=True).value


@pytest.mark.parametrize(
    "asked",
    [
        {"sequential": True, "judge": "old"},
        {"sequential": True, "metrics": "auc"},
        {"sequential": True, "by": "old"},
        {"sequential": True, "metrics": "macro-f1"},
        {"judge": "old", "group": "id"},
        {"judge": "old", "metrics": "recall[a]"},
        {"group": "id", "metrics": "f1[a]"},
        {"shares": "a=0.5,b=0.3,c=0.2", "by": "old"},
    ],
)
def test_a_combination_with_no_proof_is_refused(rivals, asked):
    with pytest.raises(InputError, match=r"cannot be combined|same at e"):
        holdout(rivals, prediction="new", **asked)
