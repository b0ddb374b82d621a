"""Labels, shapes and preprocessing, as a model takes them."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from genbound._base.errors import InputError
from genbound._data.examples import Preprocessing, model_inputs
from genbound._data.labels import shared_classes
from genbound._data.rows import read_pair
from genbound._data.sample import open_sample
from tests.data.helpers import assert_gives, codes, examples

X = np.arange(8.0).reshape(4, 2)
Y = [0, 1, 1, 0]
NCHW = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6), dtype=np.uint8)
NHWC = NCHW.transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("y", "options", "notes"),
    [
        ([0.0, 1.0, 1.0, -0.0], {"outputs": 2}, []),
        (["0", "1.0", "1", " 0"], {"outputs": 3}, []),
        (np.array(Y, bool), {"outputs": 1}, []),
        (np.array(Y)[:, None], {"outputs": 2}, []),
        (np.eye(3)[Y], {"outputs": 3}, []),
        (pd.get_dummies(Y), {"outputs": 2}, []),
        ([-1, 1, 1, -1], {"outputs": 1}, ["signed-labels"]),
        ([1, -1, -1, 1], {"outputs": 1, "classes": "+1,-1"}, []),
        ([1, 2, 2, 1], {"outputs": 2, "classes": [1, 2]}, []),
        ([1, 2, 2, 1], {"outputs": 2, "model_classes": np.array([1.0, 2.0])}, []),
        (Y, {"outputs": 2, "model_classes": np.array([False, True])}, []),
        (
            pd.Series(list("baab"), dtype="category"),
            {"outputs": 2, "model_classes": ["b", "a"]},
            [],
        ),
        (np.array([b"b", b"a", b"a", b"b"]), {"outputs": 2, "classes": "b, a"}, []),
        ([7, 8, 8, 7], {"outputs": 2, "model_classes": ["u", "v"], "classes": "7,8"}, []),
        ([9, 10, 10, 9], {}, []),
        (["NA", "None", "None", "NA"], {}, []),
    ],
)
def test_labels_become_output_indices(y, options, notes):
    bound = examples((X, y), **options)
    assert_gives(bound, X, Y)
    assert codes(bound) == notes


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1, 2, 2, 1], {"outputs": 2}, "classes: '2'.*classes='1,2'"),
        (list("abba"), {"outputs": 2}, "classes: 'a', 'b'.*classes="),
        (list("abca"), {"outputs": 2, "model_classes": "a,b"}, "classes: 'c'"),
        ([-1, 0, 1, 1], {"outputs": 1}, "3 labels for 2 classes"),
        ([0.5, 1, 1, 0], {"outputs": 2}, "'0.5'"),
        (Y, {"outputs": 3, "classes": "0,1"}, "names 2 classes, but the model has 3"),
        (Y, {"classes": "0,1,1.0"}, "'1' more than once"),
        (Y, {"classes": {0, 1}}, "in output order"),
        (Y, {"outputs": 2, "classes": "1,0", "model_classes": [0, 1]}, "Leave it out"),
        ([0, 1, np.nan, 0], {}, "row 2 .*label is missing"),
        (["a", "b", np.nan, "a"], {}, "row 2 .*label is missing"),
        (pd.Series([0, None, 1, 1], dtype="Int64"), {}, "row 1 .*label is missing"),
        ([[1, 0], [1, 1], [0, 1], [0, 1]], {}, "row 1 .*not one-hot"),
        (["Cat", "cat", "cat", "Cat"], {}, "assume='similar-labels'"),
        ([1, 2, 2, 1], {"outputs": 3}, "count from 1.*classes="),
        (["038", "38", "7", "7"], {}, "leading zeros"),
        ([1, 1, 1, 1], {}, "needs two classes"),
        ([0, 1, 1], {}, "4 examples but 3 labels"),
        (None, {}, "None for its labels"),
    ],
)
def test_labels_that_do_not_fit_are_listed(y, options, message):
    with pytest.raises(InputError, match=message):
        examples((X, y), **options)


def test_doubtful_labels_are_told():
    assert codes(examples((X, ["a", "a", "a", "Total"]))) == ["rare-labels"]


def test_a_second_sample_takes_the_classes_and_columns_of_the_first():
    frame = pd.DataFrame(X, columns=["u", "v"])
    train = examples((frame, list("abca")), preprocessing=Preprocessing.parse(mean="1,2"))
    other = open_sample((frame[["v", "u"]], list("cbcb")))
    assert_gives(train.alike(other), X - [1, 2], [2, 1, 2, 1])
    assert shared_classes(other, open_sample((X, list("dada")))) == ("a", "b", "c", "d")


@pytest.mark.parametrize(
    ("stored", "layout", "wanted"),
    [
        (NCHW, None, NCHW),
        (NHWC, None, NHWC),
        (NHWC, "nhwc", NCHW),
        (NHWC, "NHWC", NHWC),
        (NCHW, "nchw", NHWC),
        (NCHW.reshape(4, -1), None, NCHW),
        (NHWC.reshape(4, -1), "nhwc", NCHW),
        (NCHW.reshape(4, -1), "nchw", NHWC),
        (NCHW, None, NCHW.reshape(4, -1)),
        (NHWC, None, NHWC.reshape(4, -1)),
        (NHWC, "nhwc", NCHW.reshape(4, -1)),
    ],
)
def test_channels_go_where_the_model_has_them_with_their_own_mean(stored, layout, wanted):
    options = {"layout": layout, "input_shape": wanted.shape[1:]}
    assert_gives(examples((stored, Y), **options), wanted, Y)
    preprocessing = Preprocessing.parse(0.5, "1,2,3", [2, 4, 8])
    x = examples((stored, Y), preprocessing=preprocessing, **options).arrays()[0]
    first = np.array_equal(wanted.ravel(), NCHW.ravel())
    expected = (NHWC * 0.5 - [1, 2, 3]) / [2, 4, 8]
    expected = expected.transpose(0, 3, 1, 2) if first else expected
    np.testing.assert_array_equal(x, expected.reshape(wanted.shape))


@pytest.mark.parametrize("layout", [None, "nchw", "nhwc"])
@pytest.mark.parametrize("shape", [(1, 5, 6), (5, 6, 1), (30,), (1, 1, 30), (5, 6)])
def test_grey_images_fit_any_unit_axes(shape, layout):
    bound = examples((NCHW[:, 0], Y), input_shape=shape, layout=layout)
    assert_gives(bound, NCHW[:, 0].reshape(4, *shape), Y)
    assert codes(bound) == []


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (NHWC, {"input_shape": (3, 5, 6)}, "pass layout='nhwc'"),
        (NHWC, {}, "pass layout='nhwc'"),
        (NCHW, {"input_shape": (5, 6, 3)}, "pass layout='nchw'"),
        (NCHW, {"input_shape": (5, 6, 3), "layout": "nhwc"}, "if first, pass layout='nchw'"),
        (NCHW[:, 0], {"input_shape": (1, 6, 5)}, r"\(5, 6\), but the model takes \(1, 6, 5\)"),
        (X, {"input_shape": (3,)}, r"\(2,\), but the model takes \(3,\)"),
        (X, {"layout": "hwc"}, "Did you mean 'nhwc'"),
        (X, {"preprocessing": Preprocessing(mean=(1, 2, 3))}, "mean= has 3 numbers"),
        (np.ones((4, 3, 3, 3)), {"preprocessing": Preprocessing(std=(1, 2, 3))}, "layout="),
        (np.where(X == 5, np.nan, X), {}, "row 2 .*feature 1 .*: the value is missing"),
        (np.ma.masked_equal(X, 5), {}, "row 2 .*feature 1 .*: the value is missing"),
        (np.where(NCHW[3, 2, 4, 5] == NCHW, np.inf, 0)[::-1], {}, r"row 0 .*position \(.*inf"),
        (NCHW, {"preprocessing": Preprocessing(scale=1e38)}, "overflows"),
        (pd.DataFrame({"u": 1, "v": ["1", "2", "x", "4"]}), {}, "row 2 .*'v': 'x' is not a"),
        (X * 1j, {}, "real numbers"),
        ([[1], [1, 2], [1], [1]], {}, "All need one shape"),
        (X[:, :0], {}, "no features"),
    ],
)
def test_values_that_do_not_fit_are_named(x, options, message):
    with pytest.raises(InputError, match=message):
        list(examples((x, Y), **options).batches(3))


def test_a_bad_cell_keeps_its_name_when_columns_move():
    frame = pd.DataFrame({"u": [1, 2, 3, None], "v": 0.5})
    with pytest.raises(InputError, match=r"row 3 .*column 'u'"):
        list(examples((frame, Y), model_columns=["v", "u"]).batches(2))


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (X, np.float64),
        (X.astype(np.float16), np.float32),
        (X.astype(int), np.float32),
        (scipy.sparse.coo_matrix(X), np.float64),
        (pd.DataFrame(X).astype({0: "Int64"}), np.float64),
    ],
)
def test_batches_are_copies_in_float32_unless_stored_in_float64(x, dtype):
    bound = examples((x, Y))
    batch = next(bound.batches(4))
    assert batch.x.dtype == dtype
    batch.x[:] = -1
    assert_gives(bound, np.arange(8).reshape(4, 2), Y)


@pytest.mark.parametrize(
    "options", [{"scale": 0}, {"scale": "1,2"}, {"mean": "a"}, {"mean": "nan"}, {"std": [1, 0]}]
)
def test_bad_preprocessing_names_its_flag(options):
    with pytest.raises(InputError, match=f"{next(iter(options))}="):
        Preprocessing.parse(**options)


def test_identity_preprocessing():
    assert Preprocessing.parse(1, "0,0", None).is_identity
    assert not Preprocessing.parse(None, None, "1,2").is_identity


def test_unlabelled_examples_are_shaped_alike():
    frame = pd.DataFrame(X, columns=["V", "u"])
    x = model_inputs(read_pair(frame, None, "x"), input_shape=(2,), model_columns=["u", "v"])
    np.testing.assert_array_equal(x, X[:, ::-1])
    x = 2 * model_inputs(open_sample((NHWC, Y), {"layout": "nhwc"}), input_shape=(3, 5, 6))
    np.testing.assert_array_equal(x, 2.0 * NCHW)
    with pytest.raises(InputError, match="Pass a batch"):
        model_inputs(read_pair(X[0], None, "x"), input_shape=(2,))


def test_labels_with_the_index_in_another_order_are_refused():
    x, y = pd.DataFrame(X), pd.Series([0, 0, 1, 1])[::-1]
    with pytest.raises(InputError, match="index in another order"):
        open_sample((x, y))
    assert_gives(examples((x, y.loc[x.index])), X, [0, 0, 1, 1])
