"""Fixed features."""

import numpy as np
import onnxruntime
import pytest
import torch

import genbound
from genbound._models.torch.features import build_features
from genbound._network.onnx_writer import to_onnx
from tests.certify.test_own_models import job_for, prove


@pytest.mark.parametrize("name", ["gabor", "scattering"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 33, 47), (1, 100, 64)])
def test_wavelets_treat_each_image_alone_whatever_its_brightness(name, shape):
    features, x = build_features(name, shape, 0), torch.rand(3, *shape)
    x[2] = 0
    rows = features(x)
    assert not list(features.parameters()) and not rows[2].any()
    assert rows[:2].square().mean(1).tolist() == pytest.approx([1, 1], rel=1e-4)
    torch.testing.assert_close(features(255 * x[1:2]), rows[1:2], atol=1e-3, rtol=0)


def test_wavelets_tell_angles_apart_and_overlook_a_shift():
    features, x = build_features("gabor", (1, 28, 28), 0), torch.zeros(3, 1, 28, 28)
    x[0, 0, 6:22, 13], x[1, 0, 6:22, 14], x[2, 0, 13, 6:22] = 1, 1, 1
    upright, shifted, lying = features(x)
    assert (upright - shifted).norm() < (upright - lying).norm() / 3


@pytest.mark.parametrize("shape", [(3, 8, 8), (3, 33, 9), (3, 100, 64)])
def test_colour_features_treat_each_image_alone_whatever_its_brightness(shape):
    features, x = build_features("colour", shape, 0), torch.rand(3, *shape)
    x[2] = 0
    rows = features(x)
    assert rows.isfinite().all() and float(rows[0].square().mean()) == pytest.approx(1, rel=1e-4)
    torch.testing.assert_close(features(255 * x[1:2]), rows[1:2], atol=1e-3, rtol=0)
    with pytest.raises(genbound.InputError, match="three channels"):
        build_features("colour", (1, *shape[1:]), 0)


@pytest.mark.parametrize("name", ["scattering", "colour"])
def test_wavelets_are_the_same_in_onnx(name):
    features, x = build_features(name, (3, 17, 16), 0), torch.rand(5, 3, 17, 16)
    session = onnxruntime.InferenceSession(to_onnx(features, (3, 17, 16)))
    np.testing.assert_allclose(session.run(None, {"input": x.numpy()})[0], features(x), atol=1e-4)


def test_random_features_approach_a_gaussian_kernel():
    features, x = build_features("random", (8,), 0), torch.randn(40, 8) / 2
    waves = features(x)[:, 8:]
    kernel = torch.exp(-torch.cdist(x, x).square() / 8)
    assert (waves @ waves.T * 2 / 264 - kernel).abs().mean() < 0.08


def test_a_thousand_digits_are_certified(shared):
    from genbound._data.examples import bind
    from genbound._data.sample import open_sample

    sample = open_sample(shared / "data/mnist/t10k-images-idx3-ubyte.gz")
    batch = next(bind(sample, input_shape=(28, 28), outputs=None).batches(1300))
    job = job_for((batch.x[:1000], batch.y[:1000]), method="pick-to-learn")
    found = prove(job)
    guesses = found.network(job.prepared(batch.x[1000:, None])).argmax(1).numpy()
    assert np.mean(guesses != batch.y[1000:]) < found.value < 0.16
