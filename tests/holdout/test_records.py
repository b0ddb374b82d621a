"""A record verifies, and an edited value, row or model fails it."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import skops.io
import torch
from onnx import helper, numpy_helper, save
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import genbound
from genbound import InputError, Loss, holdout, verify

ASKED = {"label": "loan", "by": "sex", "require": ["recall[bad]>=0.9", 0.3], "tries": 3}


def edit(folder, *path, to):
    stored = inner = json.loads((folder / "record.json").read_text())
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = to
    (folder / "record.json").write_text(json.dumps(stored))


def test_from_the_command_line(cli, held, train, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    held.to_csv("held.csv", index=False)
    held.to_parquet("held.parquet")
    skops.io.dump(pipeline, "model.skops")
    made = cli(
        *[
            "holdout",
            "held.csv",
            "--model",
            "model.skops",
            "--label",
            "loan",
            "--require",
            "0.3",
            "--out",
            "r",
        ]
    )
    assert made.status == 0 and cli("report", "r").out == made.out

    def check(data="held.csv", *more):
        return cli("verify", "r", "--model", "model.skops", "--holdout", data, *more)

    assert check().status == check("held.parquet", "--require", 0.3).status == 0
    assert check().out.startswith("Verified") and check("held.csv", "--require", 0.01).status == 1
    assert check("held.csv", "--train", "held.csv").status == 2
    lacking = cli("verify", "r", "--holdout", "held.csv")
    assert lacking.status == 3 and "--model" in lacking.out

    held.assign(income=held.income.where(held.index != 5, held.income[5] + 1e-9)).to_csv(
        "edited.csv", index=False
    )
    assert check("edited.csv").status == 1 and "--holdout is not" in check("edited.csv").out
    nudged = copy.deepcopy(pipeline)
    nudged[-1].coef_ += 1e-9
    skops.io.dump(nudged, "model.skops")
    assert check().status == 1 and "--model is not" in check().out


@pytest.mark.parametrize(
    ("path", "to"),
    [
        (["value"], 0.01),
        (["errors"], 3),
        (["delta"], 0.001),
        (["passed"], True),
        (["tries"], 30),
        (["guarantees", 3, "value"], 0.01),
        (["guarantees", 2, "subset"], "sex=Other"),
        (["rules", 0, "met"], True),
        (["rules", 0, "outcome"], "met"),
        (["threshold"], 0.5),
        (["assumed"], [{"code": "copied-rows", "message": ""}]),
        (["model"], None),
        (["record"], None),
        (["record", "options", "tries"], 1),
        (["record", "options", "metrics"], 5),
        (["record", "options", "trust"], True),
        (["record", "options", "out"], "elsewhere"),
        (["record", "options", "arch"], "code.py:factory"),
        (["record", "options", "train"], "some.csv"),
        (["record", "inputs", "holdout"], {"of": "nothing", "sha256": None}),
    ],
)
def test_an_edited_value_fails(scored, tmp_path, path, to):
    holdout(scored, prediction="p", out=tmp_path, **ASKED)
    assert verify(tmp_path, holdout=scored)
    edit(tmp_path, *path, to=to)
    assert verify(tmp_path, holdout=scored).status == "failed"


def test_an_estimator_in_memory_is_known_by_its_parameters(held, tmp_path):
    table = held[["income", "sex", "loan"]]
    forest = RandomForestClassifier(3, random_state=0).fit(table[["income"]], table.loan)
    result = holdout(table, model=forest, out=tmp_path / "r", **ASKED)
    assert genbound.load(tmp_path / "r") == result
    table.to_csv(tmp_path / "a.csv", index=False)
    again = pickle.loads(pickle.dumps(forest))
    found = verify(tmp_path / "r", model=again, holdout=tmp_path / "a.csv")
    assert found and found.value == result.value and "recall[bad]>=0.9 is " in str(found)
    again.estimators_[0].tree_.threshold[0] += 1e-12
    assert verify(tmp_path / "r", model=again, holdout=table).status == "failed"


def test_weights_stored_beside_an_onnx_file_are_hashed(held, tmp_path):
    weights = numpy_helper.from_array(np.float32([[1, -1]]), "w")
    x, scores = (
        helper.make_tensor_value_info(*x) for x in (("x", 1, ["n", 1]), ("s", 1, ["n", 2]))
    )
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["s"])], "g", [x], [scores], [weights]
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    data = (held[["income"]].to_numpy(), held.loan == "bad")
    holdout(data, model=tmp_path / "m.onnx", out=tmp_path / "r")
    assert verify(tmp_path / "r", model=tmp_path / "m.onnx", holdout=data)
    (tmp_path / "w").write_bytes(np.float32([2, -2]).tobytes())
    assert verify(tmp_path / "r", model=tmp_path / "m.onnx", holdout=data).status == "failed"


def test_python_objects_must_be_given_again(tmp_path):
    x, y = np.arange(200.0)[:, None], np.arange(200) % 2
    again = {
        "model": lambda rows: (np.asarray(rows)[:, 0] % 2 > 0) | (np.asarray(rows)[:, 0] < 20),
        "metrics": [Loss(lambda y, p: 2.0 * (y != p), 0, 2)],
        "by": np.arange(200) % 3,
    }
    holdout(iter([(x[:50], y[:50]), (x[50:], y[50:])]), out=tmp_path, **again)
    lacking = verify(tmp_path, holdout=(x, y))
    assert (
        lacking.status == "incomplete" and "Python objects as model and metrics" in lacking.reason
    )
    found = verify(tmp_path, holdout=(x.astype(np.float32), y), **again)
    assert found and [note.code for note in found.unchecked].count("unhashed") == 2
    for change in ({"metrics": [Loss(np.not_equal, 0, 2)]}, {"by": np.arange(200) % 4}):
        assert verify(tmp_path, holdout=(x, y), **again | change).status == "failed"


def test_an_analysis(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    x, y = torch.randn(200, 3), torch.arange(200) % 2
    data = {"train": (x[:100], y[:100]), "holdout": (x[100:], y[100:])}
    report = genbound.analyze(model, out=tmp_path, tries=2, **data)
    assert genbound.load(tmp_path) == report
    assert verify(tmp_path, model=copy.deepcopy(model), **data).value == report.verdict.value
    assert (
        verify(tmp_path, model=model, **data | {"train": (x[:100], 1 - y[:100])}).status == "failed"
    )
    other = copy.deepcopy(model)
    other[0].bias.data += 1e-6
    assert verify(tmp_path, model=other, **data).status == "failed"
    edit(tmp_path, "bounds", "holdout", "value", to=0.1)
    assert "bounds.holdout.value" in verify(tmp_path, model=model, **data).reason


def test_an_analysis_with_unlabelled_rows_and_an_own_theorem(held, train, tmp_path):
    x, y, pool = train[["income"]].to_numpy(), train.loan, held[["income"]].to_numpy()
    model = LogisticRegression().fit(x, y)
    mine = {"mine": lambda profile, delta: genbound.theory.Bound.of(0.9, delta, profile)}
    given = {"model": model, "train": (x, y), "unlabelled": pool}
    report = genbound.analyze(**given, theorems=mine, out=tmp_path)
    assert {"disagreement", "mine"} <= set(report.bounds)
    assert verify(tmp_path, **given).status == "incomplete"
    assert verify(tmp_path, **given, theorems=mine)
    assert verify(tmp_path, **given | {"unlabelled": pool[1:]}, theorems=mine).status == "failed"


def test_a_record_replaces_only_a_record(cli, scored, tmp_path):
    for errors in (1, 2):
        holdout(errors=errors, samples=10, out=tmp_path / "r")
    assert verify(tmp_path / "r") and genbound.load(tmp_path / "r").errors == 2
    with pytest.raises(InputError, match="Unknown metric"):
        holdout(scored, prediction="p", metrics="f7", out=tmp_path / "r")
    counts = ["holdout", "--errors", 3, "--samples", 10, "--out"]
    assert cli(*counts, tmp_path / "r", "--html", tmp_path / "r" / "record.json").status == 2
    assert genbound.load(tmp_path / "r").errors == 2
    (tmp_path / "record.json").write_text("mine")
    assert cli(*counts, tmp_path).status == 2 and (tmp_path / "record.json").read_text() == "mine"


SAMPLES = Path(__file__).parents[1] / "samples"
RELEASED = SAMPLES / "records" / "0.1.0"
INPUTS = json.loads((RELEASED / "inputs.json").read_text())


@pytest.mark.parametrize("name", INPUTS)
def test_a_record_of_an_earlier_release_verifies(name):
    given = {keyword: RELEASED / file for keyword, file in INPUTS[name].items()}
    if name == "loss":
        given["metrics"] = [
            Loss(lambda y, p: np.where(y == p, 0, np.where(y == "yes", 5, 1)), 0, 5)
        ]
    found = verify(RELEASED / f"{name}.json", **given)
    assert found.status == "verified", found.reason
    stored = json.loads((RELEASED / f"{name}.json").read_text())
    assert found.value == pytest.approx(stored["guarantees"][0]["value"])
    evidence = {"leaky": ["copied-from-train"]}.get(name, [])
    assert [note.code for note in found.evidence] == evidence


def test_new_evidence_meets_no_requirement():
    given = {keyword: RELEASED / file for keyword, file in INPUTS["leaky"].items()}
    found = verify(RELEASED / "leaky.json", require=0.9, **given)
    assert found.status == "verified" and not found and "do not rely" in str(found)


def test_the_other_stored_samples_open():
    assert verify(SAMPLES / "record", holdout=SAMPLES / "record" / "rows.csv")
    assert genbound.load(SAMPLES / "plan.json").samples == 1390


def test_another_release_may_have_other_warnings_options_and_wording(scored, tmp_path):
    holdout(scored, prediction="p", out=tmp_path, **ASKED)
    edit(tmp_path, "warnings", to=[{"code": "since-dropped", "message": "Forged."}])
    edit(tmp_path, "assumptions", to=[{"code": "iid", "message": "Forged."}])
    edit(tmp_path, "record", "options", "since_dropped", to=1)
    found = verify(tmp_path, holdout=scored)
    assert found and "Forged" not in str(found) and "independent" in str(found)


def test_float32_scores_verify_from_a_text_file(scored, tmp_path):
    rows = scored[["loan"]].assign(
        s=np.float32(np.sin(range(len(scored))) + (scored.loan == "good"))
    )
    holdout(rows, label="loan", score="s", threshold=0.5, out=tmp_path / "r")
    rows.to_csv(tmp_path / "a.csv", index=False)
    rows.to_csv(tmp_path / "b.csv", index=False, float_format="%.3f")
    assert verify(tmp_path / "r", holdout=tmp_path / "a.csv")
    assert "precision" in verify(tmp_path / "r", holdout=tmp_path / "b.csv").reason


def test_a_requirement_on_a_record_holds_in_every_subgroup(cli, tmp_path):
    (path := tmp_path / "p.csv").write_text("y,p,g\n" + "0,0,a\n1,1,a\n" * 500 + "0,1,b\n" * 20)
    holdout(path, label="y", prediction="p", by="g", out=tmp_path / "record")
    checked = ("verify", tmp_path / "record", "--holdout", path)
    assert (cli(*checked).status, cli(*checked, "--require", 0.1).status) == (0, 1)


@pytest.mark.parametrize(
    ("asked", "headline", "anywhere"),
    [
        ({"where": "job=clerk"}, "only for rows with job=clerk", "rows with job=clerk"),
        ({"group": "branch"}, "average over the groups by branch", "counts no more than"),
        ({"by": "job", "subgroups": "clerk,smith"}, "Passed", "rows with other values count only"),
    ],
)
def test_verify_says_what_a_record_covers(scored, tmp_path, asked, headline, anywhere):
    rows = scored.assign(branch=np.arange(len(scored)) % 200)
    made = holdout(rows, label="loan", prediction="p", require=0.4, out=tmp_path, **asked)
    for result in (made, verify(tmp_path, holdout=rows)):
        text = " ".join(str(result).split())
        assert headline in result._page().headline and anywhere in text


def test_verify_says_that_a_certificate_missed_its_limit(train, tmp_path):
    made = genbound.certify(train=train, label="loan", require=0.01, out=tmp_path)
    found = verify(tmp_path, train)
    assert found and found.passed is False and "did not pass" in str(found)
    assert "Not passed" in str(made)


def test_verify_warns_of_assumptions_that_were_deleted(scored, tmp_path):
    holdout(scored, label="loan", prediction="p", out=tmp_path)
    assert not verify(tmp_path, holdout=scored).warnings
    edit(tmp_path, "assumptions", to=[])
    assert [x.code for x in verify(tmp_path, holdout=scored).warnings] == ["omitted-assumptions"]
