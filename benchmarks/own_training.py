"""Certificates of a user's own training: a loop, Lightning, transformers and a LoRA posterior.

python -m benchmarks.own_training loop MNIST_FOLDER
python -m benchmarks.own_training lightning MNIST_FOLDER
python -m benchmarks.own_training transformers sst2_train.csv --test sst2_dev.csv
python -m benchmarks.own_training lora sst2_train.csv --test sst2_dev.csv
python -m benchmarks.own_training coins [--runs 40]
python -m benchmarks.own_training --tiny
"""

import argparse
import math
import time
from functools import cache
from pathlib import Path

import pandas as pd
import torch
from torch import nn
from torch.nn import functional

import genbound
from benchmarks.idx import images

ENCODER, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 48


def small_cnn():
    """For images of 28 × 28 pixels."""

    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()

    body = nn.Sequential(*block(1, 16), *block(16, 32), *block(32, 64), nn.Flatten())
    head = nn.Linear(576, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(body, *head).to(memory_format=torch.channels_last)


def distorted(x):
    """Each image turned, stretched and shifted a little."""
    change = torch.tensor([0.12, 0.12, 0.14]) * (2 * torch.rand(len(x), 2, 3) - 1)
    grid = functional.affine_grid(torch.eye(2, 3) + change, x.shape, align_corners=False)
    return functional.grid_sample(x, grid, align_corners=False)


def plain_loop(x, y, epochs=5):
    network = small_cnn()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    steps = epochs * math.ceil(len(y) / 128)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps)
    for _ in range(epochs):
        for rows in torch.randperm(len(y)).split(128):
            optimizer.zero_grad()
            logits = network(distorted(x[rows]))
            functional.cross_entropy(logits, y[rows], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    return network


def lightning_trainer(x, y):
    import lightning

    class Digits(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = small_cnn()

        def forward(self, x):
            return self.network(x)

        def training_step(self, batch):
            return functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3)

    model, rows = Digits(), torch.utils.data.TensorDataset(x, y)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(rows, 128, shuffle=True))
    return model


@cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(ENCODER)


def tokens(sentences):
    cut = {"padding": True, "truncation": True, "max_length": TOKENS}
    return tokenizer()(list(sentences), return_token_type_ids=False, return_tensors="pt", **cut)


def batches_of_like_length(lengths, size):
    """Batches in random order that need little padding."""
    batches = (lengths + 4 * torch.rand(len(lengths))).argsort().split(size)
    return [batches[at] for at in torch.randperm(len(batches))]


def fine_tuning(sentences, labels):
    from transformers import AutoModelForSequenceClassification, get_linear_schedule_with_warmup

    model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=2).train()
    model.base_model.embeddings.requires_grad_(False)
    batches = batches_of_like_length(tokens(sentences).attention_mask.sum(1), 32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        batch = tokens(sentences[row] for row in rows)
        model(**batch, labels=torch.tensor(labels)[rows]).loss.backward()
        optimizer.step()
        schedule.step()
    model.eval()
    return lambda sentences: model(**tokens(sentences)).logits


def certify_fit(function, train, test):
    """Print the certificate, and what it costs beyond the one call that trains its model."""
    calls = []

    def fit(x, y):
        started = time.process_time()
        model = function(x, y)
        calls.append(time.process_time() - started)
        return model

    certify, started = genbound.certify, time.process_time()
    found = certify(train=train, fit=fit)
    beyond = time.process_time() - started - calls[-1]
    print(
        f"{function.__name__}: {found.value:.5f}, from {found.terms['errors']:.0f} errors in "
        f"{found.n} rows; {calls[-1]:.0f} s of training and {beyond / calls[-1]:.2f} as much beyond"
    )
    if test is not None:
        wrong = found.predict(test[0]) != torch.as_tensor(test[1]).numpy()
        print(f"test error {wrong.mean():.4f}", flush=True)


class Adapter(nn.Module):
    """A frozen layer plus `up` · `down`. `down` keeps its random values (LoRA-FA)."""

    def __init__(self, layer, rank=4):
        super().__init__()
        self.layer = layer
        self.register_buffer("down", torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x):
        return self.layer(x) + x @ self.down.T @ self.up.T


class Sentiment(nn.Module):
    """The encoder with adapters in its last two layers, and a linear head on its embedding."""

    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(ENCODER).requires_grad_(False).eval()
        layers = self.encoder.encoder.layer
        self.encoder.encoder.layer, self.top = layers[:-2], layers[-2:]
        for attention in (layer.attention.self for layer in self.top):
            attention.query, attention.value = Adapter(attention.query), Adapter(attention.value)
        self.head = nn.Parameter(torch.zeros(self.encoder.config.hidden_size))

    def embedding(self, hidden, mask):
        """From the output of the layers that have no adapter."""
        for layer in self.top:
            hidden = layer(hidden, mask[:, None, None].bool())
        return functional.normalize((hidden * mask[..., None]).sum(1))

    def forward(self, input_ids, attention_mask):
        longest = int(attention_mask.sum(1).max())
        ids, mask = input_ids[:, :longest], attention_mask[:, :longest]
        score = self.embedding(self.encoder(ids, mask)[0], mask) @ self.head
        return torch.stack([torch.zeros_like(score), score], 1)


def bayes_by_backprop(model, prior, inputs, y, epochs=3):
    """The posterior that lowers the error plus the KL divergence over n, from the prior's mean."""
    ids, mask, batches = inputs["input_ids"], inputs["attention_mask"], []
    for rows in batches_of_like_length(mask.sum(1), 32):
        own = mask[rows, : int(mask[rows].sum(1).max())]
        batches.append((model.encoder(ids[rows, : own.shape[1]], own)[0], own, 2 * y[rows] - 1))
    shifts, logs = (
        {name: torch.zeros_like(mean, requires_grad=True) for name, mean in prior.means.items()}
        for _ in range(2)
    )
    adapters = [name for name in shifts if name != "head"]
    groups = [[shifts["head"]], [shifts[name] for name in adapters], list(logs.values())]
    optimizer = torch.optim.Adam(
        [{"params": own, "lr": lr} for own, lr in zip(groups, (0.06, 0.01, 0.003), strict=True)]
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))

    def moments():
        means = {k: prior.means[k] + prior.stds[k] * shift for k, shift in shifts.items()}
        return means, {k: prior.stds[k] * log.exp() for k, log in logs.items()}

    model.forward, forward = model.embedding, model.forward
    for at in torch.cat([torch.randperm(len(batches)) for _ in range(epochs)]):
        hidden, own, signs = batches[at]
        means, stds = moments()
        drawn = {k: means[k] + stds[k] * torch.randn_like(means[k]) for k in adapters}
        features = torch.func.functional_call(model, drawn, (hidden, own))
        # The head's noise is integrated out.
        margins = signs * (features @ means["head"]) / (features * stds["head"]).norm(dim=1)
        kl = sum((shifts[k] ** 2 + (2 * x).expm1() - 2 * x).sum() / 2 for k, x in logs.items())
        optimizer.zero_grad()
        (torch.special.ndtr(-margins).mean() + 1.8 * kl / len(y)).backward()
        optimizer.step()
        schedule.step()
    model.forward = forward
    return genbound.Gaussian(*moments())


def lora(train, test, worded):
    """With `worded`, the head's prior points from one fixed sentence to its opposite."""
    torch.manual_seed(0)
    model = Sentiment()
    means = {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}
    if worded:
        ids, mask = tokens(["a terrible , boring movie", "a wonderful , moving movie"]).values()
        bad, good = model.embedding(model.encoder(ids, mask)[0], mask).detach()
        means["head"] = 20 * functional.normalize(good - bad, dim=0)
    prior = genbound.Gaussian(means, {name: 1.0 if name == "head" else 0.03 for name in means})
    train, test = ((dict(tokens(x)), torch.tensor(y)) for x, y in (train, test))
    started = time.process_time()
    posterior = bayes_by_backprop(model, prior, *train)
    trained = time.process_time()
    found = genbound.certify(
        model, train=train, test=test, prior=prior, posterior=posterior, passes=2, tries=2
    )
    print(
        f"lora: {found.value:.4f}, test error {found.test.errors / found.test.n:.4f}, guessing "
        f"{found.baseline_error:.4f}; {found.terms}; {trained - started:.0f} s of training and "
        f"{time.process_time() - trained:.0f} s to certify"
    )


def linear_rule(x, y):
    layer = nn.Linear(x.shape[1], 2, bias=False)
    layer.weight.data = torch.linalg.pinv(x).matmul(functional.one_hot(y, 2) - 0.5).T
    return layer


def coins(runs):
    """Labels are coin flips, which a linear rule can memorise. Every true error is one half."""
    below = dict.fromkeys(["holdout", "pick-to-learn", "posterior"], 0)
    for seed in range(runs):
        torch.manual_seed(seed)
        train, common = (torch.randn(200, 300), torch.randint(2, (200,))), {"delta": 0.1}
        for method in ("holdout", "pick-to-learn"):
            found = genbound.certify(train=train, fit=linear_rule, method=method, **common)
            below[method] += found.value < 0.5
        layer = linear_rule(*train)
        std = float(layer.weight.detach().std()) * 3
        prior = genbound.Gaussian({"weight": torch.zeros(2, 300)}, std)
        posterior = genbound.Gaussian({"weight": layer.weight}, std)
        found = genbound.certify(layer, train=train, prior=prior, posterior=posterior, **common)
        below["posterior"] += found.value < 0.5
    print(f"certificates below one half in {runs} runs, at delta 0.1: {below}")


def sentences(path):
    table = pd.read_csv(path)
    return table["sentence"].tolist(), table["label"].tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = ["loop", "lightning", "transformers", "lora", "coins"]
    parser.add_argument("part", choices=parts, nargs="?", default="loop")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--test", type=Path)
    parser.add_argument("--worded", action="store_true")
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if options.part == "coins" or options.tiny:
        coins(1 if options.tiny else options.runs)
    elif options.data is None or (options.part in parts[2:] and options.test is None):
        parser.error("name the data, and for sentences --test too")
    elif options.part == "lora":
        lora(sentences(options.data), sentences(options.test), options.worded)
    elif options.part == "transformers":
        import transformers.models.bert.modeling_bert  # noqa: F401 - imports are not timed

        tokenizer()
        certify_fit(fine_tuning, sentences(options.data), sentences(options.test))
    else:
        if options.part == "lightning":
            import lightning  # noqa: F401 - imports are not timed
        function = plain_loop if options.part == "loop" else lightning_trainer
        certify_fit(function, images(options.data, "train"), images(options.data, "t10k"))
