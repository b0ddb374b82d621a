"""The public surface. Once released, a name or flag may be added here but never taken away."""

import inspect
from pathlib import Path

import pytest

import genbound
from genbound import _cli

NAMES = """
    BoundLoss Certificate Fit Gaussian Guarantee Holdout InputError Loss Measures Normalize Norms
    Plan Report RobustLoss
    SpectralPenalty SpectralProjection Study Tracker Training Verification __version__ analyze
    certify holdout load measures operator_norms plan profile study theory train verify
"""


def test_the_public_names_exist_and_are_in_the_manual():
    assert set(genbound.__all__) == set(NAMES.split())
    page = (Path(__file__).resolve().parents[1] / "docs/api.md").read_text(encoding="utf-8")
    for name in set(genbound.__all__) - {"__version__"}:
        assert getattr(genbound, name).__doc__
        assert f"::: genbound.{name}\n" in page


@pytest.mark.parametrize(
    "command", [x for x in _cli.COMMANDS if x.__name__ not in ("demo", "vc", "report")]
)
def test_each_flag_is_a_keyword_of_the_same_name(command):
    function = getattr(genbound, command.__name__.replace("norms", "operator_norms"))
    flags = inspect.signature(command).parameters
    assert set(flags) <= set(inspect.signature(function).parameters)


def test_a_message_in_python_names_a_keyword_and_in_a_command_a_flag(cli, tmp_path):
    (path := tmp_path / "rows.csv").write_text("y,s\n0,0.2\n1,0.7\n")
    with pytest.raises(genbound.InputError, match=r"as in threshold=0\.5"):
        genbound.holdout(path, label="y", score="s")
    assert "--threshold 0.5" in cli("holdout", path, "--label", "y", "--score", "s").err
