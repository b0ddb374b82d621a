"""How a command ends, and what it checks before it starts."""

import json
import os

import pytest
import typer

from genbound import InputError
from genbound._base.files import check_outputs
from genbound._cli.output import check_require, emit, gate
from tests.views import records


def test_json_on_standard_output_stands_alone(capsys, tmp_path):
    result = records.awkward_report()
    emit(result, json="-", latex=tmp_path / "table.tex")
    out = capsys.readouterr().out
    assert out.isascii() and "\x1b" not in out
    assert json.loads(out) == result.to_dict()
    assert (tmp_path / "table.tex").exists()


def test_the_flag_and_not_the_suffix_picks_the_format(capsys, tmp_path):
    emit(records.measures(), json=tmp_path / "a.out", html=tmp_path / "b.out")
    assert json.loads((tmp_path / "a.out").read_text())["kind"] == "measures"
    assert (tmp_path / "b.out").read_text("utf-8").startswith("<!doctype html>")
    assert "path_norm" in capsys.readouterr().out


def test_a_failed_write_still_prints_the_answer(capsys, tmp_path):
    with pytest.raises(InputError, match="Cannot write"):
        emit(records.report(), json=tmp_path)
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


@pytest.mark.parametrize("require", [0, -0.1, 5, float("nan"), float("inf")])
def test_require_is_an_error_rate(require):
    with pytest.raises(InputError, match="--require"):
        check_require(require)


@pytest.mark.parametrize(("value", "require"), [(0.05, 0.05), (1.0, 1), (0.9, None), (None, None)])
def test_the_gate_opens(capsys, value, require):
    gate(value, require)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("value", "reason"), [(0.0500000001, "0.0500001"), (None, "no bound"), (float("nan"), "missed")]
)
def test_the_gate_shuts(capsys, value, reason):
    with pytest.raises(typer.Exit) as stop:
        gate(value, 0.05)
    out, err = capsys.readouterr()
    assert stop.value.exit_code == 1
    assert out == "" and reason in err
