"""Bounds for a model as it is, with no held-out labels: tables of docs/results/certificates.md.

    python -m benchmarks.own_network PART... [--shared DIR] [--fashion DIR] [--out DIR]

`--shared` holds data/ and models/, `--fashion` the IDX files of Fashion-MNIST, and `--out` keeps
the certificate and features for later runs. `--tiny` runs each kind of part on small data.
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader

import genbound
from benchmarks import resnet
from benchmarks.idx import images
from genbound._analyze.disagreement import Disagreement
from genbound._analyze.evaluated import Data, EvaluatedModel
from genbound._analyze.head_search import Head, HeadSearch
from genbound._data.sample import open_sample
from genbound._models.evaluation import evaluate
from genbound._models.torch.features import build_features
from tests.analysis import known_error


def timed(function, *arguments, **keywords):
    start = time.process_time()
    return function(*arguments, **keywords), time.process_time() - start


def show(name, report, bound, error, seconds):
    found = report.bounds[bound]
    terms = ", ".join(f"{term} {value:.4g}" for term, value in found.terms.items())
    print(
        f"{name}: test error {error:.4f}, guessing {report.baseline_error:.4f}, {bound} "
        f"{found.value:.5f}, verdict {report.verdict.value:.5f} by {report.verdict.bound}, "
        f"{seconds:.1f} s\n  {terms}",
        flush=True,
    )


def against_certificate(given, name, **flags):
    """A network trained by others, against the default certificate, and what that costs."""
    if given.tiny:
        train, test = (images(None, part) for part in ("train", "t10k"))
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10, bias=False))
        means = torch.stack([train[0][train[1] == y].mean(0) for y in range(10)])
        model[1].weight.data = nn.functional.normalize(means.flatten(1))
        flags, method = {}, {"arch": "linear", "features": "none", "epochs": 5}
    else:
        names = (f"data/mnist/{part}-images-idx3-ubyte.gz" for part in ("train", "t10k"))
        train, test = (given.shared / name for name in names)
        model, method = given.shared / "models" / name, {}
    folder = given.out / "mnist_certificate"
    if not (folder / "certificate.json").exists():
        genbound.certify(train=train, out=folder, **method)
    evaluated = EvaluatedModel(model, Data(flags, train, None, test), flags)
    labelled = open_sample(test)
    counted, seconds = timed(Disagreement, evaluated, folder, 0)
    tested, by_model = timed(evaluate, evaluated.predictor, labelled)
    _, by_surrogate = timed(genbound.load(folder).predict, test[0] if given.tiny else test)
    terms = counted.bound(0.05).terms
    print(
        f"{name}: test error {tested.wrong.mean():.4f}, disagreement "
        f"{counted.bound(0.05).value:.5f}, at the verdict's share {counted.bound(0.045).value:.5f}"
        f"\n  {terms}\n  {seconds:.1f} s, for {counted.record.n:,} certifying rows and "
        f"{tested.n:,} new ones. Both models on the new ones: {by_model + by_surrogate:.1f} s",
        flush=True,
    )


def mlp(given):
    against_certificate(given, "mnist_mlp_logsoftmax.onnx", scale=1 / 255)


def cnn(given):
    against_certificate(given, "mnist_cnn_batchnorm.onnx", scale=1 / 255, mean=0.1307, std=0.3081)


def boosting(given):
    """Gradient boosting on Adult, against an unfitted copy of itself."""
    if given.tiny:
        parts = (images(None, part) for part in ("train", "t10k"))
        train, test = (
            pd.DataFrame(x.flatten(1)).add_prefix("p").assign(income=y) for x, y in parts
        )
    else:
        train, test = (pd.read_csv(given.shared / f"data/adult_{x}.csv") for x in ("train", "test"))
    x, new = (table.drop(columns="income") for table in (train, test))
    words = list(x.select_dtypes(exclude="number"))
    model = HistGradientBoostingClassifier(
        categorical_features=words or None, max_iter=3 if given.tiny else 100, random_state=0
    ).fit(x, train["income"])
    report, seconds = timed(genbound.analyze, model, train, unlabelled=new, label="income")
    show("Gradient boosting", report, "disagreement", 1 - model.score(new, test["income"]), seconds)


def gabor(folder, part, file):
    """The features of norm 1, which `file` keeps for the next run, and the labels."""
    if not file.exists():
        x, y = images(folder, part)
        features = build_features("gabor", x.shape[1:], 0)
        np.savez(file, x=torch.cat([features(batch) for batch in x.split(128)]), y=y)
    stored = np.load(file)
    x = stored["x"]
    return x / np.float32(x.shape[1] ** 0.5), stored["y"]


def logistic(name, folder, given):
    """Logistic regression on `gabor` features, from the training data alone."""
    name, folder = ("digits", None) if given.tiny else (name, folder)
    train = gabor(folder, "train", given.out / f"gabor_{name}_train.npz")
    test = gabor(folder, "t10k", given.out / f"gabor_{name}_test.npz")
    model = LogisticRegression(max_iter=300).fit(*train)
    report, seconds = timed(genbound.analyze, model, train)
    show(name, report, "head", 1 - model.score(*test), seconds)


def linear_mnist(given):
    logistic("mnist", given.shared / "data/mnist", given)


def linear_fashion(given):
    logistic("fashion", given.fashion, given)


def scaling(given):
    """The search's time, as the rows and then the classes double."""
    rows, width = (300, 8) if given.tiny else (10_000, 200)
    rng = np.random.default_rng(0)
    sizes = (rows, 10), (2 * rows, 10), (4 * rows, 10), (rows, 20), (rows, 40)
    for n, classes in sizes[:1] if given.tiny else sizes:
        y = rng.integers(classes, size=n)
        centres = rng.normal(size=(classes, width)) * 3 / width**0.5
        x = (centres[y] + rng.normal(size=(n, width))).astype(np.float32)
        given = x, y, Head(centres, 0), rng.permutation(n)
        _, seconds = timed(lambda given=given: HeadSearch(*given).best(0.05))
        print(f"{n:,} rows, {classes} classes: {seconds:.1f} s", flush=True)


def with_new_head(name, model, head, features, labels, data):
    """Train only `head`, by Adam on the first rows' features, and analyse the whole model."""
    init, n = copy.deepcopy(model), len(data.dataset)
    optimizer = torch.optim.AdamW(head.parameters())
    for _ in range(10):
        for rows in torch.randperm(n).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(features[rows]), labels[rows]).backward()
            optimizer.step()
    error = float((head(features[n:]).argmax(1) != labels[n:]).double().mean())
    # On the few rows of --tiny, training hardly moves the head.
    report, seconds = timed(genbound.analyze, model, data, init=init, assume="suspicious-init")
    show(name, report, "head", error, seconds)


def frozen_resnet(given):
    """A new head on timm/resnet18.a1_in1k, for 10,000 Fashion-MNIST images padded to 32 × 32."""
    if given.tiny:
        x, y = (part[:100] for part in images(None, "train"))
        x, model = x.expand(-1, 3, -1, -1), resnet.ResNet((1, 1, 1, 1), False).eval()
    else:
        x, y = (part[:12_500] for part in images(given.fashion, "train"))
        x = nn.functional.pad((x - 0.45) / 0.225, (2, 2, 2, 2), value=-2).expand(-1, 3, -1, -1)
        model = resnet.pretrained("resnet18")
    model.fc = nn.Identity()
    with torch.no_grad():
        features = torch.cat([model(batch) for batch in x.split(128)])
    model.fc, n = nn.Linear(512, 10), len(y) * 4 // 5
    data = DataLoader(torch.utils.data.TensorDataset(x[:n], y[:n]), 64)
    with_new_head("ResNet-18", model, model.fc, features, y, data)


def frozen_transformer(given):
    """A new head on sentence-transformers/all-MiniLM-L6-v2, for SST-2's sentences."""
    import transformers

    if given.tiny:
        sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 9}
        encoder = transformers.BertModel(transformers.BertConfig(**sizes))
        ids, y, n = torch.randint(9, (100, 6)), torch.randint(2, (100,)), 80
        mask = torch.ones_like(ids)
    else:
        name = "sentence-transformers/all-MiniLM-L6-v2"
        encoder = transformers.AutoModel.from_pretrained(name)
        parts = [pd.read_csv(given.shared / f"data/sst2_{part}.csv") for part in ("train", "dev")]
        table, n = pd.concat(parts), len(parts[0])
        tokens = transformers.AutoTokenizer.from_pretrained(name)(
            list(table["sentence"]),
            padding=True,
            truncation=True,
            max_length=40,
            return_tensors="pt",
        )
        ids, mask, y = (
            tokens["input_ids"],
            tokens["attention_mask"],
            torch.tensor(table["label"].values),
        )
    model = _Sentences(encoder).eval()
    with torch.no_grad():
        features = torch.cat(
            [model.embed(*x) for x in zip(ids.split(64), mask.split(64), strict=True)]
        )
    rows = [{"input_ids": ids[i], "attention_mask": mask[i], "labels": y[i]} for i in range(n)]
    with_new_head("MiniLM", model, model.head, features, y, DataLoader(rows, 64))


class _Sentences(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, 2)

    def embed(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        return (tokens * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)

    def forward(self, input_ids, attention_mask):
        return self.head(self.embed(input_ids, attention_mask))


def coverage(given):
    """How often each bound is below the true error, at δ = 0.2."""
    shared = known_error.gaussians, known_error.memorised, known_error.sorted_rows
    for bound, own in (
        (known_error.head, known_error.near_ties),
        (known_error.disagreement, known_error.nearest_neighbour),
    ):
        for task in shared[:1] if given.tiny else (*shared, own):
            found = known_error.slack(bound, task, 1 if given.tiny else 25, 0.2)
            print(
                f"{bound.__name__} on {task.__name__}: {(found < 0).sum()} of {len(found)} fail, "
                f"least slack {found.min():.3f}",
                flush=True,
            )


PARTS = {
    part.__name__: part
    for part in (
        *(mlp, cnn, boosting, linear_mnist, linear_fashion),
        *(frozen_resnet, frozen_transformer, scaling, coverage),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path)
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        given.out = given.out or Path(scratch)
        alike = ("cnn", "linear_fashion") if given.tiny else ()
        for name in given.parts or [name for name in PARTS if name not in alike]:
            torch.manual_seed(0)
            PARTS[name](given)


if __name__ == "__main__":
    main()
