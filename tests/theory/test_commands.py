import json
from pathlib import Path

import pytest

import genbound

SAMPLES = Path(__file__).parents[1] / "samples"


def test_vc_from_widths(cli):
    result = cli("vc", 784, 256, 256, 10, "--samples", 60_000, "--json", "-")
    document = json.loads(result.out)
    assert (result.status, document["kind"], document["format"]) == (0, "vc", 1)
    assert document["genbound_version"] == genbound.__version__
    assert document["parameters"] == 269_322
    assert document["log_growth"] == pytest.approx(3303750.603776754)
    assert document["bound"]["vacuous"]

    enough = int(10 ** document["log10_samples_needed"]) + 2
    more = json.loads(cli("vc", 784, 256, 256, 10, "--samples", enough, "--json", "-").out)
    assert 0.899 < more["bound"]["value"] < 0.9


def test_vc_without_samples_or_biases(cli):
    document = json.loads(cli("vc", 2, 3, 1, "--no-bias", "--json", "-").out)
    assert (document["parameters"], document["bound"]) == (9, None)
    assert str(document["vc_dimension_upper"]) in cli("vc", 2, 3, 1, "--no-bias").out


def test_holdout_from_counts(cli, tmp_path):
    result = cli("holdout", "--errors", 219, "--samples", 10_000, "--json", tmp_path / "out.json")
    assert result.status == 0 and "2.45" in result.out
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["kind"], document["value"]) == ("holdout", pytest.approx(0.024463298181512))


@pytest.mark.parametrize(("require", "status"), [(0.0245, 0), (0.0244, 1), (5, 2)])
def test_holdout_as_a_gate(cli, require, status):
    assert (
        cli("holdout", "--errors", 219, "--samples", 10_000, "--require", require).status == status
    )


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("vc 784", "two widths"),
        ("vc 784 0 10", "width"),
        ("vc 784 10 --samples 0", "examples"),
        ("vc 784 10 --delta 1", "delta"),
        ("holdout --errors 11 --samples 10", "errors"),
        ("holdout --errors 0 --samples 0", "--samples"),
        ("holdout --errors 0 --samples 10 --delta nan", "delta"),
    ],
)
def test_bad_input(cli, arguments, word):
    result = cli(*arguments.split())
    assert (result.status, result.out) == (2, "") and word in result.err


def test_stored_samples_still_open():
    assert genbound.load(SAMPLES / "vc.json").vc_dimension_upper == 169
    assert genbound.load(SAMPLES / "holdout.json").value == pytest.approx(0.024463298181512)
