"""A backbone's features, their store, and what is refused."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from genbound import InputError
from genbound._base.files import file_sha256
from genbound._data.rows import read_pair
from genbound._data.sample import open_sample
from genbound._models.model import without_store
from genbound._models.torch.backbones import open_backbone, reopen_backbone
from tests.backbones.conftest import pictures, reviews, save_vision


def features(name, x):
    sample = read_pair(x, None, "x")
    return np.concatenate([x for _, x, _ in open_backbone(name, sample).apply(sample).chunks()])


def unit(x):
    return x / x.square().mean(-1, keepdim=True).sqrt()


@torch.no_grad()
def test_sentences_get_the_masked_mean_of_a_plain_padded_pass(language):
    from transformers import AutoModel, AutoTokenizer

    texts = [*reviews(30).sentence, "", "good " * 100]
    tokens = AutoTokenizer.from_pretrained(language)(
        texts, padding=True, truncation=True, max_length=24, return_tensors="pt"
    )
    states = AutoModel.from_pretrained(language)(**tokens).last_hidden_state
    expected = unit((states * tokens["attention_mask"][..., None]).sum(1))
    np.testing.assert_allclose(features(language, texts), expected, atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["ViT", "ResNet"])
def test_pictures_of_mixed_sizes_get_what_each_gets_alone(kind, tmp_path):
    from transformers import AutoModel, ViTImageProcessorPil

    name, images = save_vision(tmp_path, kind), pictures(20)[0]
    model, prepare = AutoModel.from_pretrained(name), ViTImageProcessorPil.from_pretrained(name)
    outputs = [model(**prepare(image, return_tensors="pt")) for image in images]
    if kind == "ViT":
        tokens = torch.cat([output.last_hidden_state for output in outputs])
        expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    else:
        expected = torch.cat([output.pooler_output.flatten(1) for output in outputs])
    np.testing.assert_allclose(features(name, images), unit(expected), atol=1e-5)


def test_the_same_pixels_in_any_form_are_computed_once(vision, computed):
    x = np.random.default_rng(0).integers(0, 256, (5, 9, 12, 3), np.uint8)
    first = features(vision, x)
    for form in (x.transpose(0, 3, 1, 2), x / 255, x.astype(np.float32), torch.tensor(x)):
        assert np.array_equal(features(vision, form), first)
    assert len(computed) == 5
    with without_store():
        assert np.array_equal(features(vision, x), first)
    assert len(computed) == 10


def test_an_interrupted_run_keeps_what_it_did(vision, computed):
    images = pictures(40)[0]
    with pytest.raises(InputError, match=r"row 30 .*does its own preprocessing"):
        features(vision, [*images[:30], np.full((8, 8, 3), -1.0), *images[30:]])
    assert computed
    features(vision, images)
    assert len(computed) == 40


def test_the_store_is_private_and_named_if_damaged(vision, cache):
    features(vision, pictures(2)[0])
    assert not next(cache.rglob("*.sqlite")).stat().st_mode & 0o077
    next(cache.rglob("*.sqlite")).write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match=r"Delete that file.*GENBOUND_CACHE"):
        features(vision, pictures(2)[0])


def test_a_backbone_is_known_by_its_files_wherever_they_are(vision, tmp_path):
    record = open_backbone(vision, read_pair(pictures(2)[0], None, "x")).record
    moved = shutil.copytree(vision, tmp_path / "moved")
    (moved / "README.txt").write_text("never loaded")
    lines = (
        f"{file_sha256(moved / name)}  {name}\n" for name in sorted(x.name for x in moved.iterdir())
    )
    released = replace(record, sha256=hashlib.sha256("".join(lines).encode()).hexdigest())
    (moved / "._config.json").write_text("a side file of macOS")
    for known in (record, released):
        assert reopen_backbone(known, elsewhere=str(moved)).folder == moved
    file = moved / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_normalize": False}))
    with pytest.raises(InputError, match="are not those of the backbone"):
        reopen_backbone(record, elsewhere=str(moved))


def test_the_hub_is_asked_for_the_recorded_revision(vision, tmp_path, monkeypatch):
    asked, snapshot = [], shutil.copytree(vision, tmp_path / ("a" * 40))

    def download(name, revision, **_):
        asked.append(revision)
        if name != "maker/model":
            raise OSError("404 Client Error. (Request ID: 1)\n\nMore lines")
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    sample = read_pair(pictures(2)[0], None, "x")
    record = open_backbone("hf:maker/model@v1", sample).record
    assert reopen_backbone(record).record.name == "hf:maker/model" and asked == ["v1", "a" * 40]
    with pytest.raises(
        InputError, match=r"Cannot get the backbone hf:no/such: 404 Client Error\. C"
    ):
        open_backbone("hf:no/such", sample)


def test_rows_of_the_wrong_kind_are_refused(vision, language, computed):
    table = reviews(9)
    for name, data, message in [
        (vision, table, "reads images, but the data holds text"),
        (language, pictures(3), "reads text, but the data holds images"),
        (vision, (np.zeros((3, 4)), [0, 1, 0]), "numbers that are not images"),
        (language, table.assign(title="x"), "has text in 'sentence'.*'title'"),
        (language, table.assign(sentence=table.sentence.shift()), "row 0 .*text is missing"),
        (vision, (np.zeros((2, 7, 8, 8)), [0, 1]), "not an image of 1, 3 or 4 channels"),
    ]:
        sample = open_sample(data)
        with pytest.raises(InputError, match=message):
            open_backbone(name, sample).apply(sample)
    assert not computed


def test_a_backbone_that_draws_at_random_is_refused(tmp_path):
    with pytest.raises(InputError, match="depend on chance"):
        features(save_vision(tmp_path, "ViTMAE"), pictures(2)[0])


def test_no_code_runs_and_no_weight_is_made_up(vision, tmp_path):
    folder, images = Path(shutil.copytree(vision, tmp_path / "copy")), pictures(2)[0]
    config, file = (folder / "config.json").read_text(), folder / "model.safetensors"
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own", "AutoModel": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(own))
    with pytest.raises(InputError, match="Cannot load the backbone"):
        features(str(folder), images)
    assert not (tmp_path / "ran").exists()

    (folder / "config.json").write_text(config)
    weights = {key: x.clone() for key, x in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file({k: x for k, x in weights.items() if "cls" not in k}, file)
    with pytest.raises(InputError, match=r"lack embeddings\.cls_token"):
        features(str(folder), images)

    file.unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="other formats can run code"):
        features(str(folder), images)
