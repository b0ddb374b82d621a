"""One small table, and one certificate of it by each method."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import genbound


def table(n, seed=0):
    """Three kinds in raw columns of very different scales."""
    rng = np.random.default_rng(seed)
    kind = rng.integers(0, 3, n)
    x = rng.standard_normal((n, 3)) + 4 * np.eye(3)[kind]
    frame = pd.DataFrame(x * [0.001, 5, 300] + [0, 2000, 0], columns=["dose", "year", "mass"])
    return frame.assign(label=np.array(["ant", "bee", "émeu"])[kind])


def blobs(n, shape=(4,), seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, n)
    x = rng.standard_normal((n, *shape)) + (2 * y - 1).reshape(-1, *[1] * len(shape))
    return x.astype(np.float32), y


@pytest.fixture(scope="session")
def csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "kinds.csv"
    table(300).to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def issued(csv, tmp_path_factory):
    """The folder of the table's certificate by a method, made once."""
    root = tmp_path_factory.mktemp("certificates")

    def folder(method):
        if not (root / method).exists():
            epochs = 200 if method == "compression" else 60
            genbound.certify(
                train=csv,
                method=method,
                out=root / method,
                delta=0.035,
                epochs=epochs,
                keep_rows=True,
            )
        return root / method

    return folder


class Copy:
    """A copy of a certificate's folder, to edit."""

    def __init__(self, source, target):
        self.folder = shutil.copytree(source, target)

    def edit(self, change):
        path = self.folder / "certificate.json"
        document = json.loads(path.read_text())
        change(document)
        path.write_text(json.dumps(document))

    def replace(self, name, content):
        """Change a file, and its hash to match."""
        (self.folder / name).write_bytes(content)
        digest = hashlib.sha256(content).hexdigest()
        self.edit(lambda document: document["files_sha256"].update({name: digest}))


@pytest.fixture
def copy_of(issued, tmp_path):
    return lambda method: Copy(issued(method), tmp_path / "copy")
