"""Whole studies, with their runs done in this process."""

import copy
import csv
import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn

import genbound
from genbound._study.runs import StudyPlan
from genbound.theory import vc_bound
from tests.studies.conftest import plan, stored_runs, write_data

QUICK = '[measures]\nonly = ["l2", "log_prod_of_fro"]\n'
LINEAR = QUICK + '[grid]\narch = "linear"\nepochs = 2\n'


def test_the_smallest_study(write, cli, started, tmp_path):
    path = write('[grid]\narch = ["mlp:32", "mlp:64,64"]\nepochs = [40]\nseed = [0, 1]\n')
    out = tmp_path / "out"
    run = cli("study", path, "--out", out, "--latex", tmp_path / "tables.tex")
    assert run.status == 0 and "not bounds" in run.out
    table, text = pd.read_parquet(out / "results.parquet"), pd.read_csv(out / "results.csv")
    assert list(table["arch"]) == ["mlp:32", "mlp:32", "mlp:64,64", "mlp:64,64"]
    assert list(table["measure.params"]) == [323, 323, 4803, 4803]
    assert (table["status"] == "done").all() and (table["train_error"] < 0.6).all()
    assert np.allclose(table["gap"], table["test_error"] - table["train_error"])
    assert table["measure.l2_dist"].notna().all() and "measure.fro_over_spec_reshaped" not in table
    assert (table["bound.covering"] >= table["test_error"]).all()
    numbers = table.select_dtypes("number").astype(float)
    assert list(text) == list(table)
    pd.testing.assert_frame_equal(text[list(numbers)].astype(float), numbers)

    stored = genbound.load(out / "study.json")
    assert stored.axes == ("arch",) and [run.id for run in stored.runs] == started
    score = next(score for score in stored.scores if score.measure == "l2")
    assert table["gap"].round(12).is_unique
    tau = stats.kendalltau(table["measure.l2"], table["gap"]).statistic
    assert score.kendall_tau.value == pytest.approx(tau)
    errors = 100 * table["test_error"][:2]
    assert f"{errors.mean():.3g} ± {errors.std():.2g}" in run.out
    latex = (tmp_path / "tables.tex").read_text(encoding="utf-8")
    assert "Kendall" in latex and f"${errors.mean():.3g} \\pm {errors.std():.2g}$" in latex


def test_a_study_checks_its_rows_and_keeps_a_run_whose_measure_fails(write, started, tmp_path):
    (tmp_path / "m.py").write_text("def bad(model):\n    return model.absent\n", encoding="utf-8")
    path = write(QUICK + 'extra = ["m.py:bad"]\n[grid]\narch = "linear"\nepochs = 2\n')
    train, test = (dict(np.load(tmp_path / f"{name}.npz")) for name in ("train", "test"))
    np.savez(
        tmp_path / "test.npz", **{key: np.concatenate([train[key], test[key]]) for key in test}
    )
    with pytest.raises(genbound.InputError, match="copied-from-train"):
        genbound.study(path, out=tmp_path / "out")
    assert not started
    result = genbound.study(path, out=tmp_path / "out", assume="copied-from-train")
    (run,) = result.runs
    assert run.measures["bad"] is None and run.measures["l2"] > 0 and run.test_error > 0
    assert [note.code for note in result.assumed] == ["copied-from-train"]
    assert "measure-failed" in {note.code for note in result.warnings}


def test_only_new_runs_are_done_and_changed_data_is_never_mixed(write, started, tmp_path):
    out = tmp_path / "out"
    first = genbound.study(write(LINEAR + "seed = 1"), out=out)
    grown = genbound.study(write(LINEAR + "seed = [0, 1]"), out=out)
    assert grown.runs[1] == first.runs[0]
    assert genbound.study(tmp_path / "study.toml", out=out) == grown
    assert started == [grown.runs[1].id, grown.runs[0].id]

    write_data(tmp_path, seed=1)
    changed = genbound.study(write(LINEAR + "seed = 1"), out=out)
    assert len(set(started)) == 3 and changed.runs[0].measures != first.runs[0].measures
    assert "other-runs" in [note.code for note in changed.warnings]


def test_all_that_changes_a_result_changes_its_identity(write, tmp_path):
    def identity(text, code="def f(weights):\n    return 1\n", delta=0.05):
        (tmp_path / "mine.py").write_text(code)
        path = write(f'{text}\n[grid]\narch = "linear"')
        (key,) = plan(path, delta=delta)[1]
        return key

    own = "[measures]\nextra = 'mine.py:f'"
    texts = ["", "scale = 2", "mean = [1]", "classes = [2, 1, 0]", "[measures]\nradius = 1", own]
    keys = [*map(identity, texts), identity("", delta=0.01), identity(own, "def f():\n return 2")]
    assert len(set(keys)) == len(keys)
    assert identity("[measures]\nover_n = true") == keys[0]


def test_samples_nest_and_both_sets_get_the_label_noise(write):
    data = plan(write(LINEAR))[0].data
    (x, y), (_, clean) = data.draw(100, 0.0, seed=3)
    (few_x, few_y), (_, noisy) = data.draw(60, 0.6, seed=3)
    assert (few_x == x[:60]).all() and len(np.unique(x, axis=0)) == 100
    assert (x[:, :3].argmax(1) == y).mean() > 0.7
    # A label is drawn afresh from all three classes, so it changes with chance 0.6 × 2/3.
    assert (few_y != y[:60]).mean() == pytest.approx(0.4, abs=0.2)
    assert (noisy != clean).mean() == pytest.approx(0.4, abs=0.08)
    assert (data.draw(100, 0.0, seed=4)[0][0] != x).any()


def test_a_diverged_run_is_recorded_and_the_rest_go_on(write, started, tmp_path):
    path = write(LINEAR + "optimizer = 'sgd'\nlr = [3e38, 1e12, 1e-9]\nweight_decay = 0.1")
    for _ in range(2):
        result = genbound.study(path, out=tmp_path / "out")
    assert [run.status for run in result.runs] == ["failed", "failed", "done"]
    assert all("diverged" in run.failure for run in result.runs[:2]) and len(started) == 3
    table = pd.read_parquet(tmp_path / "out/results.parquet")
    assert list(table["gap"].isna()) == [True, True, False]


def test_another_failure_is_tried_again(write, started, tmp_path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    path = write(LINEAR)
    with monkeypatch.context() as patch:
        patch.setattr(StudyPlan, "_run", exhausted)
        assert genbound.study(path, out=tmp_path / "out").runs[0].failure.startswith("MemoryError")
    assert genbound.study(path, out=tmp_path / "out").runs[0].status == "done"


def test_ctrl_c_loses_nothing(write, cli, started, tmp_path, monkeypatch):
    path, out, whole = write(LINEAR + "seed = [0, 1]"), tmp_path / "out", StudyPlan._run

    def interrupted(shared, task):
        if len(started) == 2:
            raise KeyboardInterrupt
        return whole(shared, task)

    monkeypatch.setattr(StudyPlan, "_run", interrupted)
    run = cli("study", path, "--out", out)
    assert run.status == 130 and "Finished runs are stored" in run.err
    assert [file.name for file in out.rglob("[!.]*.*")] == [f"{started[0]}.json"]
    assert cli("study", path, "--out", out).status == 0
    assert started[1:] == [started[1]] * 2

    (out / "runs" / f"{started[0]}.json").write_text("{")
    assert "Remove that file" in cli("study", path, "--out", out).err


def test_regularisers_early_stopping_and_over_n(write, started, tmp_path):
    text = "[grid]\narch = 'mlp:8'\nlr = 0.05\nepochs = 60\nstop_loss = 0.8\n"
    text += "samples = 80\nregularize = ['none', 'spectral']\n" + QUICK
    raw = genbound.study(write(text), out=tmp_path / "out")
    scaled = genbound.study(write(text + "over_n = true"), out=tmp_path / "out")
    assert len(started) == 2 and all(1 < run.epochs_run < 60 for run in raw.runs)
    before, after = raw.runs[1].measures, scaled.runs[1].measures
    assert after["l2"] == pytest.approx(math.sqrt(before["l2"] / 80))
    assert math.exp(after["log_prod_of_fro"]) == pytest.approx(
        math.sqrt(math.exp(before["log_prod_of_fro"]) / 80)
    )


def test_checkpoints_stand_in_for_a_grid_and_their_names_stay_text(write, started, tmp_path):
    folder, models = tmp_path / "models", {}
    (folder / "opt=sgd").mkdir(parents=True)
    names = ["=1+1 é_lr=0.1,n=5.pt", "opt=sgd/lr=1e-3-n=7.pt", "opt=sgd/lr=1e-3-n=7.init.pt"]
    for name in names:
        models[name] = nn.Linear(6, 3)
        torch.save(models[name].state_dict(), folder / name)
    (folder / "@cut.pt").write_bytes(b"PK")
    (folder / "notes.txt").touch()
    text = "[checkpoints]\nfolder = 'models'\narch = 'linear'\n[measures]\nonly = 'l2_dist'"
    result = genbound.study(write(text), out=tmp_path / "out")

    odd, cut, plain = result.runs
    assert odd.settings == {"checkpoint": names[0], "lr": 0.1, "n_setting": 5}
    assert plain.settings == {"checkpoint": names[1], "opt": "sgd", "lr": 0.001, "n_setting": 7}
    assert cut.status == "failed" and "@cut.pt" in cut.failure
    assert "other-files" in [note.code for note in result.warnings]
    model, init = (nn.utils.parameters_to_vector(models[name].parameters()) for name in names[1:])
    assert plain.measures["l2_dist"] == pytest.approx((model - init).norm().item())
    assert odd.measures["l2_dist"] is None
    test = np.load(tmp_path / "test.npz")
    wrong = models[names[1]](torch.tensor(test["x"])).argmax(1).numpy() != test["y"]
    assert plain.test_error == wrong.mean()

    with (tmp_path / "out/results.csv").open(encoding="utf-8") as stream:
        cells = [row["checkpoint"] for row in csv.DictReader(stream)]
    assert cells == ["'" + names[0], "'@cut.pt", names[1]]
    assert pd.read_parquet(tmp_path / "out/results.parquet")["checkpoint"][0] == names[0]

    torch.save(nn.Linear(6, 3).state_dict(), folder / names[0])
    again = genbound.study(tmp_path / "study.toml", out=tmp_path / "out")
    assert started[3:] == [again.runs[0].id, cut.id] and again.runs[0].id != odd.id


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"workers": 0}, "workers must be a whole number"),
        ({"workers": 10**6}, "from 1 to 4,096"),
        ({"workers": 2, "scheduler": "x"}, "not both"),
        ({"delta": 1}, "delta must lie"),
        ({"device": "gpu"}, "Unknown device"),
    ],
)
def test_bad_arguments(write, tmp_path, keywords, message):
    with pytest.raises(genbound.InputError, match=message):
        genbound.study(write(LINEAR), out=tmp_path / "out", **keywords)


def test_runs_keep_the_identity_under_which_they_were_first_stored(tmp_path):
    (tmp_path / "a.csv").write_text("u,v,label\n0.5,1,a\n1.5,2,b\n2.5,0,a\n")
    (tmp_path / "b.csv").write_text("u,v,label\n0.25,1,a\n1.5,3,b\n")
    path = tmp_path / "s.toml"
    path.write_text('[data]\ntrain = "a.csv"\ntest = "b.csv"\n[grid]\narch = "linear"\n')
    ((key, task),) = plan(path)[1].items()
    assert (key, task.seed) == ("r185fee65bf94371c", 3114345017)


def test_the_baseline_is_scored_where_the_sample_size_varies(write, started, tmp_path):
    result = genbound.study(write(LINEAR + "samples = [4, 20, 120]"), out=tmp_path / "out")
    tau = stats.kendalltau(*zip(*((1 / run.n, run.gap) for run in result.runs), strict=True))
    assert result.baseline.kendall_tau.value == pytest.approx(tau.statistic)
    assert "1/n" not in [score.measure for score in result.scores]
    assert "1/n (baseline)" in str(result)
    (line,) = result.figure("l2-by-samples").axes[0].lines
    assert list(line.get_ydata()) == [run.measures["l2"] for run in result.runs]
    assert genbound.study(write(LINEAR + "samples = 4"), out=tmp_path / "out").baseline is None


def test_own_theorems_are_applied_marked_and_part_of_the_identity(write, started, tmp_path):
    def scaled(factor):
        def theorem(profile, delta):
            return replace(vc_bound(profile, delta), log10_uncapped=factor * len(profile.margins))

        return theorem

    (tmp_path / "mine.py").write_text("def broken(profile, delta):\n    return 0.1\n")
    path = write(LINEAR.replace("[grid]", "theorems = 'mine.py:broken'\n[grid]"))
    for factor in (1, 1, 2):
        result = genbound.study(path, out=tmp_path / "out", theorems={"mine": scaled(factor)})
        table = pd.read_parquet(tmp_path / "out/results.parquet")
        assert list(table["log10_uncapped.mine"]) == [120 * factor]
    assert len(started) == 2 and "bound.pac-bayes-sharpness" in table
    notes = {note.code: note.message for note in result.warnings}
    assert "mine" in notes["unchecked-theorem"] and "'broken'" in notes["theorem-failed"]
    shared, tasks = plan(path, theorems={"a": scaled(1)})
    run, _ = pickle.loads(pickle.dumps(shared))(*tasks.values())
    assert run.log10_uncapped["a"] == 120


def test_a_network_without_a_graph_is_measured_all_the_same(write, started, tmp_path):
    layers = "nn.Linear(6, 4), nn.LayerNorm(4), nn.Linear(4, 3)"
    (tmp_path / "net.py").write_text(f"from torch import nn\nf = lambda: nn.Sequential({layers})")
    text = "[grid]\narch = 'net.py:f'\n[measures]\nonly = ['params', 'l2_dist', 'path_norm']"
    (run,) = genbound.study(write(text), out=tmp_path / "out").runs
    assert (run.measures["params"], run.measures["path_norm"]) == (51, None)
    assert 0 < run.measures["l2_dist"] < 10 * 0.001 * math.sqrt(51)  # Ten of Adam's steps.


def test_a_checkpoint_with_a_frozen_part_is_bounded_as_analyze_bounds_it(write, started, tmp_path):
    init = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 3))
    model, folder = copy.deepcopy(init), tmp_path / "models"
    model[2].weight.data += torch.randn(3, 4)
    folder.mkdir()
    torch.save(model.state_dict(), folder / "a.pt")
    torch.save(init.state_dict(), folder / "a.init.pt")
    text = "[checkpoints]\nfolder = 'models'\narch = 'mlp'\n[measures]\nonly = 'params'"
    (run,) = genbound.study(write(text), out=tmp_path / "out").runs
    report = genbound.analyze(model, tmp_path / "train.npz", init=init)
    assert run.measures["params"] == 43 and "head" in run.bounds
    assert run.log10_uncapped["vc"] == report.bounds["vc"].log10_uncapped


def test_stored_samples_still_open():
    samples = Path(__file__).parents[1] / "samples"
    study = genbound.load(samples / "study/study.json")
    assert {run.id: run for run in stored_runs(samples / "study")} == {
        run.id: run for run in study.runs
    }
    assert [run.status for run in study.runs] == ["done", "done", "failed"] and study.scores
    assert genbound.load(samples / "measures.json").measures["params"] == 21
