"""Short ways from data to what a model would be given."""

import gzip
import struct

import numpy as np

from genbound._data.examples import bind
from genbound._data.sample import open_sample


def examples(data, *, label=None, layout=None, input_shape=None, outputs=None, **options):
    reading = {key: options.pop(key) for key in ("sheet", "rotate", "drop") if key in options}
    reading |= {"label": label, "layout": layout}
    sample = open_sample(data, reading, inputs=options.get("model_columns"))
    shape = input_shape or sample.natural_shape
    return bind(sample, input_shape=shape, outputs=outputs, **options)


def codes(bound):
    return [note.code for note in bound.notes]


def assert_gives(bound, x, y):
    got_x, got_y = bound.arrays()
    assert bound.n == len(y)
    assert got_x.shape == np.shape(x)
    np.testing.assert_array_equal(got_x, x)
    np.testing.assert_array_equal(got_y, y)


def idx_bytes(array, claimed=None):
    shape = claimed or array.shape
    return bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape) + array.tobytes()


def write_idx(folder, x, y, suffix=""):
    pack = gzip.compress if suffix else bytes
    (folder / f"a-labels-idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(y.astype(np.uint8))))
    path = folder / f"a-images-idx3-ubyte{suffix}"
    path.write_bytes(pack(idx_bytes(x)))
    return path
