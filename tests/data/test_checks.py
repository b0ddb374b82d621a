"""Hashes, digests and the warnings about suspicious data."""

import hashlib
import itertools

import numpy as np
import pytest

from genbound._data.checks import unscaled_bytes
from genbound._data.digests import row_hashes
from genbound._data.examples import Preprocessing
from tests.data.helpers import examples

X = np.random.default_rng(0).integers(0, 256, (20, 8, 8), dtype=np.uint8)
FLAT = X.reshape(20, -1)
Y = np.arange(20) % 2


@pytest.mark.parametrize("values", [(-1.0, 1.0), (0.0, 1.0), (1.0, 2.0)])
def test_rows_that_differ_only_in_signs_or_exponents_have_different_hashes(values):
    rows = np.array(list(itertools.product(values, repeat=16)))
    assert len(np.unique(row_hashes(rows) % 2**56)) == 2**16


def test_hashes_ignore_precision_and_the_sign_of_zero():
    assert row_hashes(np.array([[5.1, 0.0]])) == row_hashes(np.array([[5.1, -0.0]], np.float32))


@pytest.mark.parametrize(
    ("x", "preprocessing", "warned"),
    [
        (X, {}, True),
        (FLAT.astype(float), {"mean": 0.5}, True),
        (X, {"scale": 1 / 255}, False),
        (X, {"std": 255}, False),
        (X / 255, {}, False),
        (X // 16, {}, False),
        (FLAT[:, :5], {}, False),
    ],
)
def test_unscaled_bytes(x, preprocessing, warned):
    bound = examples((x, Y), preprocessing=Preprocessing.parse(**preprocessing))
    assert [note.code for note in unscaled_bytes(bound.sample, bound.preprocessing)] == [
        "unscaled-bytes"
    ] * warned


def test_the_digest_is_as_documented():
    values = hashlib.sha256(np.array([1, 0, 2.5, 4], "<f8").tobytes()).digest()
    labels = hashlib.sha256(b'"b"\n"7"\n').digest()
    bound = examples(([[1, -0.0], [2.5, 4]], ["b", "7.0"]), preprocessing=Preprocessing(3))
    assert bound.digest() == hashlib.sha256(values + labels).hexdigest()


def test_the_digest_sees_the_last_bit_a_label_and_the_order():
    x = FLAT.astype(float)
    nudged = x.copy()
    nudged[5, 5] = np.nextafter(x[5, 5], 999)
    samples = [(x, Y), (nudged, Y), (x, np.r_[1, Y[1:]]), (x[::-1], Y[::-1])]
    assert len({examples(sample).digest() for sample in samples}) == 4
