"""A study replaces its own earlier result, whole, and nothing else."""

import itertools
import shutil
from pathlib import Path

import pandas as pd
import pytest

import genbound
from genbound._base.files import output_folder, settle
from genbound._study.runs import StudyPlan
from tests.studies.conftest import DATA

STUDY = '[measures]\nonly = "l2"\n[grid]\narch = "linear"\nepochs = 1\n'
RESULT = ("results.parquet", "results.csv", "study.json")


@pytest.fixture(autouse=True, scope="module")
def _each_run_once():
    """These tests are about files. A run's id decides its result, so no run is repeated."""
    done, run = {}, StudyPlan._run

    def remembered(plan, task):
        if (key := plan.id_of(task)) not in done:
            done[key] = run(plan, task)
        return done[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StudyPlan, "_run", remembered)
        yield


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("name", [*RESULT, "runs"])
def test_a_file_of_the_user_stays(write, cli, started, tmp_path, name):
    path = write(STUDY)
    (tmp_path / name).write_text('{"kind": "mine"}')
    before = contents(tmp_path)
    run = cli("study", path, "--out", tmp_path)
    assert run.status == 2 and name in run.err and "another folder" in run.err
    assert contents(tmp_path) == before and not started


def test_an_earlier_table_that_is_now_the_data_stays(write, cli, started, tmp_path):
    genbound.study(write(STUDY), out=tmp_path)
    before = (tmp_path / "results.csv").read_bytes()
    path = write(STUDY, DATA.replace("train.npz", "results.csv"))
    run = cli("study", path, "--out", tmp_path)
    assert run.status == 2 and "inputs" in run.err
    assert (tmp_path / "results.csv").read_bytes() == before


def test_a_page_replaces_no_input_and_no_result(write, cli, started, tmp_path):
    (tmp_path / "mine.py").write_text("def f():\n    return 1\n")
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/report.json").write_text("mine")
    path = write(STUDY.replace("[grid]", "extra = 'mine.py:f'\n[grid]"))
    result = genbound.study(path, out=tmp_path)
    assert "other-runs" not in [note.code for note in result.warnings]
    before = contents(tmp_path)
    for name in ("test.npz", "mine.py", "study.toml", *RESULT, f"runs/{started[0]}.json"):
        assert cli("study", path, "--out", tmp_path, "--html", tmp_path / name).status == 2
    assert cli("study", path, "--out", tmp_path, "--json", tmp_path / "study.json").status == 0
    assert contents(tmp_path) == before


def test_two_studies_cannot_share_a_folder(write, started, tmp_path):
    with output_folder(tmp_path / "out"), pytest.raises(genbound.InputError, match="Another run"):
        genbound.study(write(STUDY), out=tmp_path / "out")
    assert not started


def test_a_study_stopped_at_any_write_leaves_the_old_result_or_the_new(
    write, started, tmp_path, monkeypatch
):
    first, out, rename = tmp_path / "first", tmp_path / "out", Path.replace
    genbound.study(write(STUDY), out=first)
    path, sizes = write(STUDY + "seed = [0, 1]"), []
    for allowed in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(first, out)
        left = iter(range(allowed))

        def stopping(source, target, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return rename(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", stopping)
            try:
                genbound.study(path, out=out)
                break
            except KeyboardInterrupt:
                pass
        settle(out)
        runs = [run.id for run in genbound.load(out).runs]
        assert list(pd.read_csv(out / "results.csv")["run"]) == runs
        assert list(pd.read_parquet(out / "results.parquet")["run"]) == runs
        sizes.append(len(runs))
    assert set(sizes) == {1, 2} and sizes == sorted(sizes)
