"""Certificates that each release wrote go on verifying and predicting, whatever is tuned since."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import genbound
from genbound._certify import job, proving, recipe, rows
from genbound._certify.methods import pac_bayes, pick_to_learn
from genbound._models.torch import zoo

SAMPLES = Path(__file__).parents[1] / "samples"
FOLDERS = sorted((SAMPLES / "certificates").glob("format-*/*"))


@pytest.fixture
def retuned(monkeypatch):
    """A later genbound, with other defaults and other rules."""
    for home, name, value in [
        (pac_bayes, "_WORK", 1e6),
        (pac_bayes, "_BATCH_ROWS", 7),
        (pac_bayes, "_SINGLE_DRAW_WORK", 1),
        (pac_bayes, "_ROWS_FOR_MORE_STAGES", (20, 40)),
        (recipe, "_ONE_IN", 4),
        (job, "_MANY_COLUMNS", 1),
        (job, "_FLAG_SPREAD", 3.0),
        (rows, "_MOST_CATEGORIES", 1),
        (pick_to_learn, "_STOP_RATIO", 2.0),
        (pick_to_learn, "_RIDGE", 5.0),
        (pick_to_learn, "_MOST_PICKS", 10),
        (pick_to_learn, "_MOST_START_VALUES", 100),
        (pick_to_learn.KernelLearner, "growth", 2),
        (pick_to_learn.NetworkLearner, "growth", 2),
    ]:
        monkeypatch.setattr(home, name, value)
    monkeypatch.setitem(zoo.DEFAULT_WIDTHS, "mlp", (2,))
    later = replace(recipe.RULES, untrained_spread=9.0, lattice=1.0, monte_carlo_share=0.5)
    monkeypatch.setattr(proving, "RELEASED", (*recipe.RELEASED, later))
    monkeypatch.setattr(proving, "RULES", later)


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
