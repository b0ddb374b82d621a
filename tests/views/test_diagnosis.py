"""What the page blames does not move when the network's decisions have not."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import genbound
from genbound._analyze import figures as diagnosis
from genbound.theory import Bound
from tests.views import records


@cache
def analysed(classes, log2_scale):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 30), nn.ReLU(), nn.Linear(30, classes))
    x = torch.randn(100, 40)
    y, scaled = model(x).argmax(1), copy.deepcopy(model)
    for parameter in scaled[2].parameters():
        parameter.data *= 2.0**log2_scale
    return genbound.analyze(scaled, (x, y))


def bound_rows(report):
    return next(x for x in report._page().sections if x.title == "Each bound").table.rows


def gamma_curves(report):
    lines = report.figure("gamma").axes[0].lines
    return [x for line in lines if len(line.get_xdata()) > 2 for x in line.get_xdata()]


@settings(max_examples=5, derandomize=True, deadline=None, phases=[Phase.generate])
@given(st.sampled_from([2, 3]), st.floats(-20, 20))
def test_no_diagnosis_changes_when_the_last_layer_is_scaled(classes, log2_scale):
    before, after = analysed(classes, 0), analysed(classes, log2_scale)
    assert after.verdict == before.verdict
    assert list(after.bounds) == list(before.bounds)
    for old, new in zip(before.bounds.values(), after.bounds.values(), strict=True):
        # Rounding to the grid of prices moves a factor by under 2 %.
        assert diagnosis.factors(new) == pytest.approx(diagnosis.factors(old), abs=0.008)
        assert new.layer_shares == pytest.approx(old.layer_shares, abs=0.005)
    blamed = [
        [(row[0], row[-1].partition(" (")[0]) for row in bound_rows(report)]
        for report in (before, after)
    ]
    assert blamed[0] == blamed[1] and "norms over margin" in diagnosis.factors(
        after.bounds["covering"]
    )


def test_the_gamma_figure_does_not_move_either():
    before, after = (gamma_curves(analysed(2, log2_scale)) for log2_scale in (0, 10))
    assert before and after == pytest.approx(before, abs=0.002)


def test_each_bound_has_its_source_and_only_terms_that_mean_something():
    terms = {"gamma": 9.0, "price": 50.0, "input_radius": None, "uncapped_gamma": 2.0}
    bounds = {
        "covering": Bound(1.0, 0.05, True, 3.0, 9.0, terms),
        "frobenius": Bound(0.3, 0.05, False, 0.0, 3.0, terms),
    }
    rows = records.report(bounds=bounds)._page().part("appendix")[0].table.rows
    assert [(name, shown) for name, _, shown in rows] == [
        ("frobenius", "gamma = 9, price = 50, uncapped_gamma = 2"),
        ("covering", "uncapped_gamma = 2"),
    ]
    assert "Golowich" in rows[0][1] and "Telgarsky" in rows[1][1]


def test_the_held_out_bound_names_no_examples_needed():
    rows = bound_rows(records.report())
    assert (rows[0][0], rows[0][3]) == ("holdout", "-")
