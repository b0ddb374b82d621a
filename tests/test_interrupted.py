"""Each writing command, killed or out of space at each of its writes, loses nothing."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.linear_model import LogisticRegression

import genbound
from genbound._train import train
from tests.studies.conftest import run_in_this_process

STUDY = '[data]\ntrain = "d.csv"\ntest = "e.csv"\n[grid]\narch = "linear"\nepochs = 1\nlr = {}\n'
# Each command, and the flags that make its earlier result differ.
COMMANDS = {
    "holdout d.csv --label label --prediction a --out out --json r.json": "--delta 0.1",
    "analyze m.skops --holdout d.csv --out out --latex r.tex": "--delta 0.1",
    "certify --train d.csv --out out --json r.json": "--seed 1",
    "train --train d.csv --arch linear --epochs 1 --out out/m.onnx --json r.json": "--seed 1",
    "study s.toml --out out --workers 1": "--seed 1",
    "norms m.skops --json vc.json": "",
    "measures m.skops --train d.csv --only params --json r.json": "--seed 1",
    "vc 3 2 --json r.json": "--delta 0.1",
    "plan --expect 0.1 --require 0.5 --json r.json": "--delta 0.1",
    "report vc.json --html r.html --latex r.tex": "",
}


def contents(folder):
    """Every file that a user sees. A study's finished runs are kept apart from its result."""
    if (folder / "out/.committed").exists():
        genbound.load(folder / "out")  # Opening the folder finishes its replacement.
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    seen = (p for p in paths if not any(x.startswith(".") or x == "runs" for x in p.parts))
    return {path.as_posix(): (folder / path).read_bytes() for path in seen}


def assert_whole(found, old, new):
    # Two files have no one rename, so a model may be left alone, but never beside a wrong file.
    alone = "out/m.init.onnx" in new and "out/m.init.onnx" not in found
    for name in {*found, *old, *new} - ({"out/m.init.onnx"} if alone else set()):
        assert found.get(name) in (old.get(name), new.get(name)), name
    if not alone:
        assert in_out(found) in (in_out(old), in_out(new))


def export_once(monkeypatch):
    """Exporting is slow, and every run here but the first exports the same weights."""
    export, done = train.to_onnx, {}

    def remembered(model, *arguments, **keywords):
        key = str(model.state_dict())
        return done.get(key) or done.setdefault(key, export(model, *arguments, **keywords))

    monkeypatch.setattr(train, "to_onnx", remembered)


def in_out(files):
    return {name: content for name, content in files.items() if name.startswith("out/")}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_the_old_result_or_the_new_one_is_whole(command, cli, tmp_path, monkeypatch):
    work, start = tmp_path / "work", tmp_path / "start"
    (work / "out").mkdir(parents=True)
    monkeypatch.chdir(work)
    run_in_this_process(monkeypatch)
    export_once(monkeypatch)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.integers(2, size=120), "b": rng.normal(size=120)})
    skops.io.dump(LogisticRegression().fit(table, table.b > 0), "m.skops")
    table.assign(label=1 * (table.b > 0))[:60].to_csv("d.csv", index=False)
    table.assign(label=1 * (table.b > 0))[60:].to_csv("e.csv", index=False)
    Path("s.toml").write_text(STUDY.format(0.1))
    Path("out/notes.txt").write_text("the user's own")
    cli("vc", 3, 2, "--json", "vc.json")
    assert cli(*f"{command} {COMMANDS[command]}".split()).status == 0
    cli("vc", 4, 2, "--json", "vc.json")
    shutil.copytree(work, start)
    old = contents(work)

    # A kill leaves the disk as it is at that moment, so a copy made then stands for it.
    moments = []

    def copying(step):
        def run(*arguments, **keywords):
            moments.append(shutil.copytree(work, tmp_path / f"killed-{len(moments)}"))
            return step(*arguments, **keywords)

        return run

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        assert cli(*command.split()).status == 0
    new = contents(work)
    assert moments and new["out/notes.txt"] == b"the user's own"
    for moment in moments:
        assert_whole(contents(moment), old, new)

    for full_at in itertools.count():
        monkeypatch.chdir(shutil.copytree(start, tmp_path / f"full-{full_at}"))
        writes = itertools.count()

        def fsync(_, writes=writes, full_at=full_at):
            if next(writes) >= full_at:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            run = cli(*command.split())
        if run.status == 0:
            break
        assert run.status == 2 and "No space left" in run.err and "Traceback" not in run.err
        found = contents(Path.cwd())
        assert_whole(found, old, new)
        assert in_out(found) in (in_out(old), in_out(new))
    assert full_at
