"""The answer on one screen."""

import io
import re
import sys
import unicodedata
from dataclasses import replace

import pytest

from genbound._base.notes import Note
from genbound._base.text import printable
from genbound._cli.ending import finish
from genbound._study.result import Estimate
from genbound.theory._profile import Bound
from tests.views import records


def words(result):
    return " ".join(str(result).split())


def test_the_verdict_comes_first_with_guessing_beside_it():
    first, second, *_ = str(records.report()).splitlines()
    assert first == "With 95 % confidence the error is at most 2.45 %."
    assert "commonest class has an error of 88.6 %." in second


@pytest.mark.parametrize(
    "part",
    [
        "539 training errors in 60,000",
        "covering 100 % 1,110 2.5e11 spectral norms (2,780)",
        "frobenius: it needs two classes; this model has 10.",
        "worst first 9: 4.22 %",
        "fc1 dense 784 75 4.3866 4.3867",
        "Lipschitz constant is at most 58.49.",
        "independent draws",
    ],
)
def test_the_screen_holds(part):
    assert part in words(records.report())


def test_a_tiny_delta_is_not_certainty():
    assert str(records.report(delta=1e-7)).startswith("With 99.99999 % confidence")


@pytest.mark.parametrize("value", [0.9, 1.0])
def test_a_vacuous_verdict_says_what_to_do(value):
    bounds = {"vc": Bound(value, 0.05, True, 0.5, 7.0)}
    text = words(
        records.report(
            verdict=records.verdict("vc", value),
            bounds=bounds,
            holdout=None,
            remedies=("holdout", "certify"),
        )
    )
    assert text.startswith("Nothing here beats guessing")
    assert "holdout=new_data" in text and "genbound.certify(" in text


def test_a_vacuous_verdict_does_not_deny_a_better_bound():
    text = words(records.report(verdict=records.verdict("vc", 0.95)))
    assert text.startswith("The verdict, an error of at most 95 %, does not beat guessing.")


def test_no_verdict_promises_nothing():
    text = words(records.report(verdict=None, bounds={}, holdout=None, per_class=(), layers=()))
    assert text.startswith("No bound applies")
    assert "confidence" not in text


def test_a_bound_above_the_commonest_class_is_pointed_out():
    assert "an error of 1 %, so the bound is no better." in words(
        records.report(baseline_error=0.01)
    )
    assert "no better" not in words(records.report())


def test_a_verdict_above_the_least_bound_is_explained():
    assert "to allow for picking the lowest" in words(
        records.report(verdict=records.verdict("vc", 0.03))
    )


def test_a_deep_network_with_many_classes_fits_on_the_screen():
    names = [f"block{index}" for index in range(200)]
    deep = records.report(names, names, 900.0, lipschitz_upper=None, log10_lipschitz_upper=400.5)
    lines = str(deep).splitlines()
    assert len(lines) <= 45
    assert max(map(len, lines)) <= 100
    assert "block199 dense" in words(deep) and "block0 dense" not in words(deep)
    assert "192 more layers" in words(deep) and "190 more classes" in words(deep)
    assert "3.163e400" in words(deep)


def test_eighty_columns_wrap_names_but_no_number(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    finish(records.report(["encoder.block." * 8, "fc"]))
    lines = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out).splitlines()
    assert max(map(len, lines)) <= 80 and len(lines) <= 45
    assert any(line.split()[-2:] == ["4.3866", "4.3867"] for line in lines)


def test_a_number_keeps_its_percent_sign_on_its_line():
    note = Note("long", "x" * 84 + " 12.3 % more")
    assert "12.3 %" in str(records.report(warnings=(note,)))


def test_names_stay_text():
    text = str(records.awkward_report())
    assert all(unicodedata.category(c) not in ("Cc", "Cf") for c in text.replace("\n", ""))
    for name in records.AWKWARD:
        assert printable(name).replace("\n", "\\n") in text


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "shift_jis"])
def test_a_terminal_that_is_not_utf8(monkeypatch, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    finish(records.awkward_report())
    text = stream.buffer.getvalue().decode(encoding)
    assert text.startswith("With 95 % confidence the error is at most 2.45 %.")
    assert "\\U0001f600" in text


def test_norms():
    assert str(records.norms()).startswith("The network's Lipschitz constant is at most 58.49.")
    unknown = records.norms(lipschitz_upper=None, log10_lipschitz_upper=None)
    assert str(unknown).startswith("No Lipschitz bound")


def test_certificate():
    text = words(records.certificate())
    assert text.startswith("With 96.5 % confidence the error is at most 8.35 %.")
    assert "draws new weights" in text and "draws: 1,800,000" in text
    assert words(records.certificate(value=0.95, vacuous=True)).startswith("Nothing here beats")


def test_the_terminal_groups_assumptions_unless_asked_for_all(capsys):
    codes = ("fixed-architecture", "fixed-steps", "random-split", "other")
    result = records.certificate(assumptions=tuple(Note(code, f"{code}!") for code in codes))
    assert re.findall(r"\S+!", str(result)) == ["other!"] and words(result).count("chosen") == 1
    finish(result, assumptions=True)
    assert len(re.findall(r"\S+!", capsys.readouterr().out)) == 4


def test_a_measure_is_never_called_a_bound():
    text = words(records.measures())
    assert "path_norm 1.234e12" in text and "distance: it needs --init." in text
    assert "bound" not in text.replace("none is a bound", "")


def test_study():
    text = words(records.study())
    assert text.startswith("Over 12 networks, path_norm ranks the generalization gap best")
    assert "1 failed" in text and "it diverged" in text and "measures, not bounds" in text
    assert "from chance" not in text
    unsure = replace(records.study().scores[0], kendall_tau=Estimate(0.4, -0.1, 0.9))
    assert "from chance" in words(records.study(scores=(unsure,)))
    assert "no measure can be ranked" in words(records.study(runs=(), scores=()))
