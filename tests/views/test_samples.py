"""Files that earlier runs wrote still open, with their numbers."""

from pathlib import Path

from scipy.stats import beta

import genbound

SAMPLES = Path(__file__).parents[1] / "samples"


def test_analysis():
    report = genbound.load(SAMPLES / "analysis.json")
    assert isinstance(report, genbound.Report)
    errors, n = report.holdout.errors, report.holdout.n
    assert 0 <= report.verdict.value - beta.ppf(0.95, errors + 1, n - errors) < 1e-9
    assert str(report).startswith("With 95 % confidence the error is at most 2.35 %.")
    assert report._repr_html_().count("<svg") == 9


def test_norms():
    norms = genbound.load(SAMPLES / "norms.json")
    assert isinstance(norms, genbound.Norms)
    assert str(norms).startswith("The network's Lipschitz constant is at most 17.25.")
