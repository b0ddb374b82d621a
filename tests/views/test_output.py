"""How a command ends, and what it checks before it starts."""

import html
import json
import os
import re

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import genbound
from genbound import InputError
from genbound._base.files import check_outputs
from genbound._cli.ending import finish
from genbound._results.page import missed_limit
from tests.views import records


def test_json_on_standard_output_stands_alone(capsys, tmp_path):
    result = records.awkward_report()
    finish(result, json="-", latex=tmp_path / "table.tex")
    out = capsys.readouterr().out
    assert out.isascii() and "\x1b" not in out
    assert json.loads(out) == result.to_dict()
    assert (tmp_path / "table.tex").exists()


def test_the_flag_and_not_the_suffix_picks_the_format(capsys, tmp_path):
    finish(records.measures(), json=tmp_path / "a.out", html=tmp_path / "b.out")
    assert json.loads((tmp_path / "a.out").read_text())["kind"] == "measures"
    assert (tmp_path / "b.out").read_text("utf-8").startswith("<!doctype html>")
    assert "path_norm" in capsys.readouterr().out


def test_a_failed_write_still_prints_the_answer(capsys, tmp_path):
    with pytest.raises(InputError, match="Cannot write"):
        finish(records.report(), json=tmp_path)
    assert "2.45 %" in capsys.readouterr().out


def test_good_outputs_pass_and_nothing_is_created(tmp_path):
    check_outputs("-", None, tmp_path / "new" / "a.json", inputs=[None, tmp_path / "absent"])
    assert not list(tmp_path.iterdir())


def test_bad_outputs_are_refused(tmp_path):
    model = tmp_path / "model.onnx"
    model.write_text("weights")
    (tmp_path / "link").symlink_to(model)
    cases = [
        ([model], "one of the inputs"),
        ([tmp_path / "link"], "one of the inputs"),
        ([tmp_path / "x" / ".." / "model.onnx"], "one of the inputs"),
        ([tmp_path], "not an ordinary file"),
        ([model / "a.json"], "is not a folder"),
        ([tmp_path / "a", str(tmp_path / "a")], "twice"),
        ([tmp_path / ("a" * 5000)], "Cannot write"),
    ]
    for outputs, message in cases:
        with pytest.raises(InputError, match=message):
            check_outputs(*outputs, inputs=[model])
    assert model.read_text() == "weights"


def test_a_folder_without_permission_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    with pytest.raises(InputError, match="no permission"):
        check_outputs(tmp_path / "a.json")


@pytest.mark.parametrize(("value", "require"), [(0.05, 0.05), (1.0, 1), (0.9, None), (None, None)])
def test_the_gate_opens(value, require):
    assert missed_limit(value, require) == []


@pytest.mark.parametrize(
    ("value", "reason"), [(0.0500000001, "0.0500001"), (None, "no bound"), (float("nan"), "missed")]
)
def test_the_gate_shuts(value, reason):
    assert reason in missed_limit(value, 0.05)[0]


def test_a_flag_that_is_given_twice_is_refused(cli):
    run = cli("holdout", "--errors", 1, "--samples", 100, "--delta", 0.1, "--delta", 0.01)
    assert run.status == 2 and "--delta is given twice" in run.err


def test_names_in_markdown_stay_text(tmp_path):
    names = [
        "*a* | `b`",
        "<img src=x>",
        "[c](http://d.example)",
        "@team #12",
        "$x_1$ \\",
        "www.e.example",
    ]
    rows = pd.DataFrame({"label": [0, 1] * 300, "answer": [0, 1] * 300, "g": np.repeat(names, 100)})
    genbound.holdout(rows, prediction="answer", by="g").save(tmp_path / "a.md")
    page = MarkdownIt("commonmark").enable("table").render((tmp_path / "a.md").read_text("utf-8"))
    assert set(re.findall(r"<(\w+)", page)) <= {
        "h3",
        "p",
        "strong",
        "ul",
        "li",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert "@team" not in page and "http://" not in page and "www.e" not in page
    shown = html.unescape(page).replace("\u200b", "")
    assert all(name in shown for name in names)
