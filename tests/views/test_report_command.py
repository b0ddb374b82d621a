"""`genbound report` and `genbound.load`."""

import json
import subprocess
import sys

import pytest

import genbound
from genbound._base.errors import command_line
from tests.views import records


@pytest.mark.parametrize(
    "make", [records.awkward_report, records.norms, records.measures, records.study]
)
def test_load_gives_back_what_was_saved(tmp_path, make):
    make().save(tmp_path / "result.json")
    assert genbound.load(tmp_path / "result.json") == make()


def test_load_opens_a_study_folder(tmp_path):
    records.study().save(tmp_path / "study.json")
    assert genbound.load(tmp_path) == records.study()


@pytest.mark.parametrize(
    ("command", "first"),
    [
        ("vc 2 3 1 --samples 10000", "The VC dimension is at most "),
        ("vc 2 3 1", "The VC dimension is at most "),
        ("holdout --errors 3 --samples 169", "With 95 % confidence the error is at most 4.53 %."),
    ],
)
def test_results_from_counts_are_shown_and_opened(cli, tmp_path, command, first):
    run = cli(*command.split(), "--json", tmp_path / "a.json")
    assert run.out.startswith(first)
    with command_line():
        assert run.out == f"{genbound.load(tmp_path / 'a.json')}\n"


def test_load_gives_a_certificate_its_predictor(tmp_path):
    records.certificate().save(tmp_path / "certificate.json")
    for path in (tmp_path, tmp_path / "certificate.json"):
        assert isinstance(genbound.load(path), genbound.Certificate)
        loaded = genbound.load(path).to_dict()
        assert loaded.pop("guarantees")[0]["value"] == records.certificate().value
        assert loaded.items() <= records.certificate().to_dict().items()


def test_one_result_is_redrawn_as_it_was(cli, tmp_path):
    result = records.norms()
    result.save(tmp_path / "a.json")
    flags = [
        part
        for flag, suffix in {"html": "html", "latex": "tex", "pdf": "pdf"}.items()
        for part in (f"--{flag}", tmp_path / f"again.{suffix}")
    ]
    run = cli("report", tmp_path / "a.json", *flags)
    assert (run.status, run.out, run.err) == (0, f"{result}\n", "")
    for suffix in ("html", "tex", "pdf"):
        result.save(tmp_path / f"first.{suffix}")
        assert (tmp_path / f"again.{suffix}").read_bytes() == (
            tmp_path / f"first.{suffix}"
        ).read_bytes()


def test_results_of_one_name_are_told_apart_by_their_folders(cli, tmp_path):
    records.report().save(tmp_path / "true" / "a.json")
    records.report(log10=5.0).save(tmp_path / "random" / "a.json")
    run = cli("report", tmp_path / "true" / "a.json", tmp_path / "random" / "a.json")
    assert "covering true/a 95 % 100 % 1,110 covering random/a 95 % 100 % 100,000" in " ".join(
        run.out.split()
    )


def test_it_needs_neither_torch_nor_pyplot(tmp_path):
    records.certificate().save(tmp_path / "out" / "certificate.json")
    script = (
        "import sys; sys.modules['torch'] = sys.modules['matplotlib.pyplot'] = None\n"
        "from genbound._cli import main; main()"
    )
    command = [sys.executable, "-c", script, "report", tmp_path / "out", "--html", tmp_path / "p"]
    assert b"8.35 %" in subprocess.check_output(command)
    assert "<svg" in (tmp_path / "p").read_text("utf-8")


def edited(**changes):
    return json.dumps(records.report().to_dict() | changes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a genbound result"),
        (edited()[:200], "not a genbound result"),
        ("[" * 100_000, "not a genbound result"),
        ("[1]", "no 'kind'"),
        (edited(kind="poem"), "kind 'poem'"),
        (edited(format=2), "Upgrade genbound"),
        (edited(delta="small"), "damaged at delta"),
        (edited(delta=float("nan")), "NaN"),
        (edited(holdout={"n": 1, "errors": 10**400}), "damaged at holdout.errors"),
        (edited(holdout={"n": 1, "errors": 2}), "2 is not from 0 to 1"),
        (edited(baseline_error="1e999"), "not a finite number"),
        (edited(model="\ud800"), "not Unicode text"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_gets_one_message(cli, tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    run = cli("report", tmp_path / "a.json", "--html", tmp_path / "a.html")
    assert (run.status, run.out) == (2, "")
    assert message in run.err
    assert not (tmp_path / "a.html").exists()


def test_bad_arguments_get_one_message(cli, tmp_path):
    file = tmp_path / "a.json"
    records.measures().save(file)
    for arguments, message in [
        ([tmp_path / "absent.json"], "no such file"),
        ([tmp_path], "neither certificate.json nor study.json"),
        ([file, file], "twice"),
        ([file, "--html", file], "one of the inputs"),
        ([file, "--pdf", tmp_path / "a.pdf"], "no figures"),
    ]:
        run = cli("report", *arguments)
        assert run.status == 2 and message in run.err
    assert genbound.load(file) == records.measures()
