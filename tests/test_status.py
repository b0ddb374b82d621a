"""Status 1 means a missed requirement or a failed verification, and nothing else does."""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import genbound
from genbound._analyze import result as from_counts
from tests.data.helpers import write_idx

COUNTS = ("holdout", "--errors", "5", "--samples", "100")


def command(*arguments, stdout=subprocess.PIPE, **environment):
    words = [sys.executable, "-m", "genbound", *arguments]
    return subprocess.run(
        words, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | environment
    )


def test_a_missed_requirement_is_1_and_bad_input_2(cli):
    assert [cli(*COUNTS, "--require", x).status for x in (0.5, 0.01, 7)] == [0, 1, 2]
    assert cli("holdout", "--no-such-flag").status == 2


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (KeyError("x"), 4, "fault of genbound's own"),
        (MemoryError(), 2, "too little memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), 2, "too little memory"),
        (SystemExit(0), 2, "called exit"),
        (SystemExit(1), 2, "called exit"),
        (EOFError(), 2, "closed early"),
    ],
)
def test_a_crash_is_never_1(error, status, words, cli, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(from_counts, "vc_record", fail)
    run = cli("vc", 3, 2)
    assert (run.status, "Traceback" in run.err) == (status, status == 4)
    assert words in run.err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_disk_and_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    for target in (os.open("/dev/full", os.O_WRONLY), writer):
        with os.fdopen(target, "w"):
            run = command(*COUNTS, "--json", "-", stdout=target)
        assert (run.returncode, run.stderr.count(b"\n")) == (2, 1), run.stderr


def test_output_in_cp1252(monkeypatch, tmp_path):
    assert command("analyze", "--help", PYTHONIOENCODING="cp1252").returncode == 0
    report = genbound.analyze(torch.nn.Linear(2, 2), (torch.randn(9, 2), torch.arange(9) % 2))
    assert "√" in str(report)
    with (tmp_path / "out").open("w", encoding="cp1252") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        print(report)
    assert b"sqrt" in (tmp_path / "out").read_bytes()


def test_a_flag_that_a_command_has_no_use_for_is_refused(cli):
    run = cli("vc", 3, 2, "--seed", 1)
    assert run.status == 2 and "--seed" in run.err


def test_no_output_replaces_a_file_that_was_read(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = write_idx(
        tmp_path, np.arange(32, dtype="u1").reshape(8, 2, 2), np.arange(8) % 2, ".gz"
    )
    Path("net.py").write_text("import torch\nmake = lambda: torch.nn.Linear(4, 2)\n")
    torch.save(torch.nn.Linear(4, 2).state_dict(), "w.pt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        run = cli("analyze", "w.pt", "--arch", "net.py:make", "--holdout", images, "--json", path)
        assert run.status == 2 and "one of the inputs" in run.err
    assert {path: path.read_bytes() for path in before} == before
    assert len(before) == 4 and gzip.decompress(before[images])


def test_a_missing_file_is_reported_before_torch_is_imported():
    run = command("analyze", "absent.onnx", "--holdout", "absent.csv", PYTHONPROFILEIMPORTTIME="1")
    assert run.returncode == 2 and not re.search(rb"\| +torch\n", run.stderr)


class Greedy(torch.nn.Linear):
    def __init__(self, most_rows):
        super().__init__(3, 2)
        self.most_rows = most_rows

    def forward(self, x):
        if len(x) > self.most_rows:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return super().forward(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda: genbound.operator_norms(Greedy(0), (3,)),
        lambda: genbound.holdout((torch.randn(500, 3), torch.arange(500) % 2), model=Greedy(100)),
    ],
)
def test_too_little_memory_is_not_blamed_on_the_model(call):
    with pytest.raises(RuntimeError, match="allocate memory"):
        call()
