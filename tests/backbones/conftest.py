"""Tiny random backbones in local folders, and data for them."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from genbound._models.torch.backbones import Encoder

WORDS = ["good", "fine", "great", "bad", "poor", "awful", "film", "the", "a", "was"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GENBOUND_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def computed(monkeypatch):
    """The keys of the rows that have been through a backbone."""
    keys, vectors = [], Encoder.vectors

    def spy(self, rows):
        for batch in vectors(self, rows):
            keys.extend(batch)
            yield batch

    monkeypatch.setattr(Encoder, "vectors", spy)
    return keys


def save_vision(folder, kind="ViT", **options):
    import transformers

    torch.manual_seed(0)
    if kind == "ResNet":
        options |= {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    else:
        options |= {"image_size": 16, "patch_size": 4, "intermediate_size": 16, **SMALL}
    config = getattr(transformers, f"{kind}Config")(**options)
    getattr(transformers, f"{kind}Model")(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    return save_vision(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def language(tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("language")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokens), "intermediate_size": 16, "max_position_embeddings": 24}
    BertModel(BertConfig(**sizes, **SMALL), add_pooling_layer=False).save_pretrained(folder)
    BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(folder)
    return str(folder)


def reviews(n, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, n)
    texts = [
        " ".join([*rng.choice(WORDS[6:], rng.integers(3)), *rng.choice(WORDS[3 * k :][:3], 5)])
        for k in y
    ]
    return pd.DataFrame({"sentence": texts, "label": np.array(["praise", "blame"])[y]})


def pictures(n, seed=0):
    """Reddish and bluish pictures, of mixed sizes."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, n)
    tints = np.array([[120, 0, 0], [0, 0, 120]])
    arrays = [rng.integers(0, 130, (*rng.integers(8, 30, 2), 3)) + tints[k] for k in y]
    return [Image.fromarray(x.astype(np.uint8)) for x in arrays], np.array(["red", "blue"])[y]


@pytest.fixture(scope="session")
def album(tmp_path_factory):
    folder = tmp_path_factory.mktemp("album")
    for i, (picture, label) in enumerate(zip(*pictures(80), strict=True)):
        (folder / label).mkdir(exist_ok=True)
        picture.save(folder / label / f"{i}.png")
    return folder
