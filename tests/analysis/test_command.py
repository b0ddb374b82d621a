"""The command line: its output, its gate and its refusals."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import genbound
from tests.analysis.test_analyze import halfplane, task

ANALYZE = ("analyze", "m.pt", "--arch", "mlp")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(halfplane().state_dict(), "m.pt")
    x, y = task(1000)
    np.savez("d.npz", x=x, y=y)
    np.savez("wide.npz", x=np.ones((4, 3)), y=y[:4])
    np.savez("nan.npz", x=np.where(np.arange(1000)[:, None] == 700, np.nan, x), y=y)
    np.savez("label.npz", x=x, y=y * 7)
    (tmp_path / "cut.pt").write_bytes((tmp_path / "m.pt").read_bytes()[:300])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "d.npz").read_bytes()[:300])
    (tmp_path / "m.h5").touch()


def test_json_on_standard_output_is_the_python_result(cli):
    run = cli(*ANALYZE, "--train", "d.npz", "--json", "-")
    wording = {"not_applicable": None}  # It names flags in one, and keywords in the other.
    report = genbound.analyze("m.pt", "d.npz", arch="mlp").to_dict()
    assert json.loads(run.out) | wording == report | wording
    run = cli("norms", "m.pt", "--arch", "mlp", "--json", "-")
    assert json.loads(run.out)["lipschitz_upper"] == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize(("require", "status"), [(0.2, 0), (0.1, 1)])
def test_the_gate(cli, require, status):
    run = cli(*ANALYZE, "--holdout", "d.npz", "--require", require)
    assert run.status == status
    assert run.out.startswith("With 95 % confidence the error is at most 1")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("analyze none.onnx --train d.npz", "none.onnx: no such file"),
        ("analyze m.h5 --train d.npz", "--trust"),
        ("analyze . --train d.npz", "is a folder"),
        ("analyze cut.pt --arch mlp --train d.npz", "cut.pt"),
        ("analyze m.pt --train d.npz", "--arch"),
        ("analyze m.pt --arch mlp", "--train"),
        ("analyze m.pt --arch mlp --train cut.npz", "cut.npz"),
        ("analyze m.pt --arch mlp --train wide.npz", "shape (3,)"),
        ("analyze m.pt --arch mlp --train nan.npz", "row 700"),
        ("analyze m.pt --arch mlp --train label.npz", "7"),
        ("analyze m.pt --arch mlp --train d.npz --delta 1", "delta"),
        ("analyze m.pt --arch mlp --train d.npz --delta nan", "delta"),
        ("analyze m.pt --arch mlp --train d.npz --gamma 0", "gamma"),
        ("analyze m.pt --arch mlp --train d.npz --device gpu", "device"),
        ("analyze m.pt --arch mlp --train d.npz --device cuda:99", "CUDA"),
        ("analyze m.pt --arch mlp --train d.npz --init m.pt", "--init"),
        ("analyze m.pt --arch mlp --train d.npz --json d.npz", "inputs"),
        ("norms m.pt --arch mlp --input-shape 3,x", "--input-shape"),
        ("norms m.pt --arch mlp --input-shape 3", "shape (2,)"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(cli, arguments, words):
    run = cli(*arguments.split())
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert words in run.err


def test_demo(cli):
    said = cli("demo", "--json", "demo.json").out
    assert len(said.splitlines()) <= 30 and "Warning" not in said
    report = genbound.load("demo.json").to_dict()
    assert report["holdout"]["errors"] / report["holdout"]["n"] < report["verdict"]["value"] < 0.1
    assert report["verdict"]["bound"] == "disagreement" and "holdout" not in report["bounds"]
    assert {"vc", "pac-bayes-spectral", "pac-bayes-margin", "covering"} < set(report["bounds"])


def modules_after(code):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_help_loads_nothing_heavy():
    loaded = modules_after("import genbound._cli")
    assert not {"torch", "numpy", "pandas", "pydantic", "matplotlib"} & loaded


def test_a_network_is_analysed_without_importing_scikit_learn():
    loaded = modules_after("import genbound; genbound.analyze('m.pt', 'd.npz', arch='mlp')")
    assert not {"sklearn", "scipy.stats"} & loaded


def test_the_version(cli):
    assert cli("--version").out == f"{genbound.__version__}\n"


def test_report_gives_one_result_back_as_json(cli):
    cli("vc", 4, 2, "--json", "vc.json")
    assert (
        json.loads(cli("report", "vc.json", "--json", "-").out)
        == genbound.load("vc.json").to_dict()
    )
    assert cli("report", "vc.json", "vc.json", "--json", "-").status == 2
