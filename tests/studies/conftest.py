import numpy as np
import pytest

from genbound._study import study as driver
from genbound._study.runs import StudyPlan
from genbound._study.settings import read_study_file

DATA = '[data]\ntrain = "train.npz"\ntest = "test.npz"\n'


def write_data(folder, seed=0):
    random = np.random.default_rng(seed)
    for name, n in (("train", 120), ("test", 400)):
        x = random.normal(size=(n, 6)).astype(np.float32)
        np.savez(
            folder / f"{name}.npz", x=x, y=(x[:, :3] + random.normal(0, 0.3, (n, 3))).argmax(1)
        )


def plan(path, theorems=(), delta=0.05, seed=0):
    """What the runs of a study share, and its tasks by id."""
    file = read_study_file(path)
    shared = StudyPlan(file, path.parent, dict(theorems), delta, "cpu")
    return shared, shared.tasks(file, path.parent, seed, trust=False)


def stored_runs(out):
    return [driver.read_run(path) for path in driver.run_files(out / "runs").values()]


@pytest.fixture
def write(tmp_path):
    """Write a study file of this text, under a [data] section, beside a little data."""
    write_data(tmp_path)

    def write(text, data=DATA):
        path = tmp_path / "study.toml"
        path.write_bytes(text if isinstance(text, bytes) else (data + text).encode())
        return path

    return write


@pytest.fixture
def started(monkeypatch):
    return run_in_this_process(monkeypatch)


def run_in_this_process(monkeypatch):
    """Save the start of workers. Returns a list that gets the id of each run that is started."""
    ids = []

    def run_here(work, tasks, workers):
        for key, task in tasks.items():
            ids.append(key)
            yield key, work(task)

    monkeypatch.setattr(driver, "run_locally", run_here)
    return ids
