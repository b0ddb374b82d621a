"""Figures show the record's numbers, and leave matplotlib as they found it."""

import math
import re
from dataclasses import replace

import matplotlib
import pytest

from genbound import InputError
from genbound._analyze.result import Margins, comparison_page
from genbound._results.figures import as_figure
from tests.views import records

pytestmark = pytest.mark.filterwarnings("error")


def test_the_figures_of_each_kind():
    assert " ".join(records.report()._page().plots) == (
        "bounds classes factors layers margins gamma samples norms singular-values"
    )
    assert " ".join(records.norms()._page().plots) == "norms singular-values"
    assert " ".join(records.certificate()._page().plots) == "bounds parts"
    assert " ".join(records.study()._page().plots) == (
        "ranking best margins errors-by-arch errors-by-label_noise bounds-by-arch "
        "bounds-by-label_noise measures-by-arch measures-by-label_noise"
    )


def test_a_figure_without_data_is_left_out():
    bare = records.report(verdict=None, bounds={}, per_class=(), layers=(), margins=None)
    assert bare._page().plots == {}
    assert "No bound applies" in bare._repr_html_()
    with pytest.raises(InputError, match="no figures"):
        bare.figure("bounds")


def test_a_misspelt_figure_is_named():
    with pytest.raises(InputError, match="Did you mean 'margins'"):
        records.report().figure("margin")


def test_bounds_stand_against_guessing_and_the_measured_error():
    axes = records.report().figure("bounds").axes[0]
    places = [line.get_xdata()[0] for line in axes.lines]
    for expected in (math.log10(0.9), math.log10(0.0219), math.log10(0.024464), 3.0433):
        assert pytest.approx(expected) in places


def test_margins_are_normalised_on_one_scale_even_past_the_range_of_a_float():
    def with_normaliser(log10):
        return records.report(margins=Margins((-1.0, 2.0, 4.0), log10, log10))

    page = comparison_page({"true": with_normaliser(500), "random": with_normaliser(501)})
    axes = as_figure(page.plots["margins"]).axes[0]
    assert list(axes.lines[0].get_xdata()) == pytest.approx([-1, 2, 4])
    assert list(axes.lines[1].get_xdata()) == pytest.approx([-0.1, 0.2, 0.4])
    assert axes.get_xlabel() == "normalised margin, in units of 10⁻⁵⁰⁰"


def test_a_deep_network_with_no_errors_is_drawn_as_pdf(tmp_path):
    deep = records.report([f"l{i}" for i in range(200)], "ab", 900.0, holdout=None)
    deep = replace(deep, train=replace(deep.train, errors=0))
    deep.save(tmp_path / "figures.PDF")
    assert len(re.findall(rb"/Type /Page\b", (tmp_path / "figures.PDF").read_bytes())) == 9


def test_the_users_settings_are_neither_used_nor_changed(tmp_path):
    names = ["$\\oops{$", "_orig_mod.fc"]
    with matplotlib.rc_context({"text.usetex": True, "font.size": 31}):
        before = dict(matplotlib.rcParams)
        figure = records.norms(names).figure("singular-values")
        assert dict(matplotlib.rcParams) == before
    figure.savefig(tmp_path / "figure.pdf")
    labels = figure.legends[0].get_texts()
    assert [label.get_text().strip() for label in labels] == names
    assert not any(label.get_usetex() for label in labels)


def test_a_tick_label_is_not_read_as_mathematics(tmp_path):
    records.norms(["$\\oops{$"]).figure("norms").savefig(tmp_path / "figure.svg")
    assert "$\\oops{$" in (tmp_path / "figure.svg").read_text("utf-8")


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.json, \.html, \.md, \.tex or \.pdf"):
        records.report().save(tmp_path / "report.docx")
    assert not list(tmp_path.iterdir())
