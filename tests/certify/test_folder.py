"""A certificate's folder loses nothing: neither the earlier certificate nor a user's file."""

import errno
import os

import pytest

import genbound
from genbound._base.files import output_folder
from tests.certify.conftest import blobs


def contents(folder):
    files = (x for x in folder.rglob("*") if x.is_file() and x.name != ".genbound.lock")
    return {str(x.relative_to(folder)): x.read_bytes() for x in files}


def test_a_full_disk_at_any_write_leaves_the_old_certificate(issued, copy_of, monkeypatch):
    folder, new, sync = copy_of("holdout").folder, genbound.load(issued("pac-bayes")), os.fsync
    (folder / ".resume").mkdir()
    (folder / ".resume" / "notes.txt").write_text("mine")
    before = contents(folder)
    for room in range(4):
        left = iter(range(room))

        def filling(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", filling)
        with pytest.raises(genbound.InputError, match="No space"):
            new.save(folder)
        assert contents(folder) == before
    monkeypatch.setattr(os, "fsync", sync)
    new.save(folder)
    assert contents(folder) == contents(issued("pac-bayes")) | {".resume/notes.txt": b"mine"}


def test_a_second_run_is_refused_while_the_first_holds_the_folder(tmp_path):
    with output_folder(tmp_path), pytest.raises(genbound.InputError, match="Another run"):
        genbound.certify(train=blobs(40), out=tmp_path)


@pytest.mark.parametrize("name", ["model.onnx", "certificate.json"])
@pytest.mark.parametrize("beside", ["a killed run", "a certificate"])
def test_a_file_of_the_users_is_not_replaced(name, beside, copy_of, tmp_path):
    folder = copy_of("holdout").folder if beside == "a certificate" else tmp_path
    (folder / ".resume").mkdir()
    (folder / name).write_text("mine")
    before = contents(folder)
    with pytest.raises(genbound.InputError, match="would be replaced"):
        genbound.certify(train=blobs(40), out=folder)
    assert contents(folder) == before


@pytest.mark.parametrize("view", ["c/certificate.json", "c/model.onnx", "c"])
def test_a_page_cannot_take_a_name_of_the_certificate(view, cli, csv, tmp_path):
    run = cli("certify", "--train", csv, "--out", tmp_path / "c", "--html", tmp_path / view)
    assert run.status == 2 and not (tmp_path / "c").exists()
