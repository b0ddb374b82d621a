"""The defaults for natural images."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch.nn import functional

import genbound
from genbound._certify import opening
from genbound._certify.opening import Request, open_job
from genbound._data.sample import open_sample
from genbound._models.torch import zoo
from genbound._train.loop import are_photographs, augment, mirror_keeps_class


def photographs(n, side=12):
    """Noisy colour images of upright or lying stripes."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, n)
    stripes = np.sin(np.arange(side) * 1.3 + rng.uniform(0, 7, (n, 1, 1, 1)))
    stripes = np.where(y[:, None, None, None], stripes, stripes.transpose(0, 1, 3, 2))
    x = 128 + 60 * stripes + rng.normal(0, 15, (n, 3, side, side))
    return x.clip(0, 255).astype(np.uint8), y


def test_digits_are_neither_photographs_nor_mirrored():
    digits = load_digits()
    x, y = torch.tensor(digits.images).float()[:, None], torch.tensor(digits.target)
    assert not are_photographs(x) and not mirror_keeps_class(x, y)
    either_way = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x, x.flip(-1))
    assert mirror_keeps_class(either_way, y)


def test_cifar_is_photographs_and_is_mirrored(shared):
    data = np.load(shared / "data/cifar10_test_2000.npz")
    x, y = torch.tensor(data["x"]).float(), torch.tensor(data["y"]).long()
    assert are_photographs(x) and mirror_keeps_class(x, y)


@pytest.mark.parametrize("mirror", [False, True])
def test_augmenting_gives_every_shift_and_nothing_else(mirror):
    x = torch.rand(1, 3, 16, 20)
    padded = functional.pad(x, (1, 1, 1, 1), "reflect")[0]
    allowed = [padded[:, i : i + 16, j : j + 20] for i in range(3) for j in range(3)]
    allowed += [image.flip(-1) for image in allowed] * mirror
    made = augment(x.expand(300, -1, -1, -1), mirror)
    assert {a.numpy().tobytes() for a in made} == {a.numpy().tobytes() for a in allowed}


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 33, 9), (4, 224, 160)])
def test_photonet_fits_any_image(shape):
    model = zoo.build("photonet:4,4,8", shape, 5, bias=False).eval()
    assert model(torch.zeros(2, *shape)).shape == (2, 5)


def test_photographs_get_photonet(monkeypatch, tmp_path):
    monkeypatch.setattr(opening, "_PHOTONET_ROWS", 200)
    monkeypatch.setitem(zoo.DEFAULT_WIDTHS, "photonet", (8, 8))
    data = photographs(400)
    found = genbound.certify(train=data, epochs=8, out=tmp_path)
    assert (found.recipe.arch, found.recipe.features) == ("photonet", None)
    verified = genbound.verify(tmp_path, data)
    assert found.empirical_error < 0.05 and found.settings["standardise"] and verified
    assert "unusual-settings" not in {note.code for note in verified.unchecked}


def test_only_the_learning_rows_choose_the_model(monkeypatch):
    seen = []
    monkeypatch.setattr(opening, "are_photographs", lambda x: seen.append(x) or True)
    job = open_job(Request(), open_sample(photographs(40)))
    assert job.recipe.features == "colour" and job.split[0].role == "learn"
    assert np.array_equal(seen[0], job.rows.x[job.order[: job.split[0].stop]])
