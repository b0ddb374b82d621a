"""Certificates that each release wrote go on verifying and predicting, whatever is tuned since."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import genbound
from genbound._certify import encoding, job, split
from genbound._certify import split as settings
from genbound._certify.methods import pac_bayes as monte_carlo
from genbound._certify.methods import pick_to_learn, recursive
from genbound._certify.methods import pick_to_learn as learners
from genbound._models.torch import zoo

SAMPLES = Path(__file__).parents[1] / "samples"
FOLDERS = sorted((SAMPLES / "certificates").glob("format-*/*"))


@pytest.fixture
def retuned(monkeypatch):
    """A later genbound, with other defaults and other rules."""
    for home, name, value in [
        (monte_carlo, "_WORK", 1e6),
        (monte_carlo, "_BATCH_ROWS", 7),
        (monte_carlo, "_SINGLE_DRAW_WORK", 1),
        (recursive, "_ROWS_FOR_MORE_STAGES", (20, 40)),
        (split, "_ONE_IN", 4),
        (job, "_MANY_COLUMNS", 1),
        (job, "_FLAG_SPREAD", 3.0),
        (encoding, "_MOST_CATEGORIES", 1),
        (pick_to_learn, "_STOP_RATIO", 2.0),
        (learners, "_RIDGE", 5.0),
        (learners, "_MOST_PICKS", 10),
        (learners, "_MOST_START_VALUES", 100),
        (learners.KernelLearner, "growth", 2),
        (learners.NetworkLearner, "growth", 2),
    ]:
        monkeypatch.setattr(home, name, value)
    monkeypatch.setitem(zoo.DEFAULT_WIDTHS, "mlp", (2,))
    later = replace(settings.RULES, untrained_spread=9.0, lattice=1.0, monte_carlo_share=0.5)
    monkeypatch.setattr(settings, "RELEASED", (*settings.RELEASED, later))
    monkeypatch.setattr(settings, "RULES", later)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_certificate_verifies_and_predicts(folder, retuned):
    stored = genbound.load(folder)
    if len(stored.recipe.input_shape) > 1:
        data = SAMPLES / "certificates" / "stripes.npz"
        x, y = np.load(data).values()
    else:
        raw = "encoding.json" in stored.files_sha256
        data = SAMPLES / ("certificates/people.csv" if raw else "certificate/kinds.csv")
        x = pd.read_csv(data)
        y = x.pop("label")
    answer = genbound.verify(folder, data)
    assert answer.status == "verified", answer.reason
    # One sample has a prior that fits all of its rows, and was stored with a warning of that.
    assert {note.code for note in answer.evidence} <= {note.code for note in stored.warnings}
    assert answer.value == pytest.approx(stored.guarantees[0].value, rel=1e-9)
    assert np.mean(stored.predict(x, seed=0) != y) <= stored.value


def test_a_certificate_in_format_1_is_saved_as_one_and_says_that_its_rows_must_be_unsorted(
    tmp_path,
):
    genbound.load(SAMPLES / "certificates/format-1/holdout").save(tmp_path)
    assert genbound.load(tmp_path).to_dict()["format"] == 1
    answer = genbound.verify(tmp_path, SAMPLES / "certificate/kinds.csv")
    assert "unsorted-rows" in {note.code for note in answer.unchecked}
