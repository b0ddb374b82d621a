"""Datasets, loaders and streams lose no row and leave the global generators alone."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data as td

from genbound._base.errors import InputError
from genbound._data.loaders import check_sampler_order
from genbound._data.sample import open_sample
from tests.data.helpers import assert_gives, codes, examples

X = torch.arange(40.0).reshape(10, 4)
Y = torch.arange(10) % 3
ITEMS = list(zip(X, Y, strict=True))


def batches():
    yield from zip(X.split(4), Y.split(4), strict=True)


class OneShot(td.IterableDataset):
    def __init__(self):
        self.items = iter(ITEMS)

    def __iter__(self):
        return self.items


class Noisy(td.Dataset):
    def __len__(self):
        return 600

    def __getitem__(self, index):
        return np.array([torch.rand(()).item(), np.random.rand(), random.random()]), index % 2


class Doubling(td.DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


def one_buffer():
    buffer = torch.empty(1, 4)
    for x, y in ITEMS:
        yield buffer.copy_(x), y[None]


SOURCES = {
    "tensors": lambda: (X.clone().requires_grad_(), Y),
    "bfloat16": lambda: [X.bfloat16(), list(Y)],
    "TensorDataset": lambda: td.TensorDataset(X, Y),
    "Subset": lambda: td.Subset(td.TensorDataset(X, Y), range(10)),
    "list of examples": lambda: ITEMS,
    "list of two batches": lambda: [(X[:5], Y[:5]), (X[5:], Y[5:])],
    "shuffled, dropping the last": lambda: td.DataLoader(ITEMS, 4, shuffle=True, drop_last=True),
    "batch sampler": lambda: td.DataLoader(ITEMS, batch_sampler=[[9, 0, 1], [*range(2, 9)]]),
    "lists of numbers": lambda: td.DataLoader([(x.tolist(), int(y)) for x, y in ITEMS], 4),
    "dictionaries": lambda: td.DataLoader([{"image": x, "label": y} for x, y in ITEMS], 3),
    "own collate": lambda: td.DataLoader(range(10), 4, collate_fn=lambda at: (X[at], Y[at])),
    "ready batches": lambda: td.DataLoader(list(batches()), None, shuffle=True),
    "subclass": lambda: Doubling(td.TensorDataset(X / 2, Y), 4),
    "generator": batches,
    "reused buffer": one_buffer,
    "one-shot dataset": OneShot,
    "one-shot loader": lambda: td.DataLoader(OneShot(), 4, drop_last=True),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_pass_gives_every_row_in_order(source):
    data = SOURCES[source]()
    before = torch.get_rng_state()
    bound = examples(data, outputs=3)
    assert_gives(bound, X, Y)
    assert bound.digest() == examples((X.numpy(), Y.numpy())).digest()
    assert bound.sample.labels() == ("0", "1", "2")
    assert codes(bound) == []
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": td.RandomSampler(ITEMS, replacement=True)},
        {"sampler": td.RandomSampler(ITEMS, num_samples=15)},
        {"sampler": td.WeightedRandomSampler([1.0] * 10, 5, replacement=False)},
        {"batch_sampler": td.BatchSampler(td.WeightedRandomSampler([1.0] * 10, 2), 2, False)},
        {"sampler": [0, 1, 1]},
    ],
)
def test_weights_and_replacement_are_refused(options):
    with pytest.raises(InputError, match="by weight or with replacement"):
        open_sample(td.DataLoader(ITEMS, **options))


def test_a_sampler_of_some_rows_is_followed_and_told():
    sampler = td.SubsetRandomSampler([7, 2, 3])
    bound = examples(td.DataLoader(td.TensorDataset(X, Y), 2, sampler=sampler), outputs=3)
    assert_gives(bound, X[[2, 3, 7]], Y[[2, 3, 7]])
    assert "3 of its dataset's 10 rows" in bound.notes[0].message


def test_random_transforms_repeat_between_passes_but_not_between_rows_or_samples():
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    bound = examples(Noisy())
    x, y = bound.arrays()
    assert_gives(bound, x, y)
    other = bound.alike(open_sample(Noisy(), name="the held-out data")).arrays()[0]
    assert len(np.unique([x, other])) > 0.99 * 2 * x.size
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


def test_labels_beyond_the_first_batch_count():
    signs = td.DataLoader([(x, 1 if at < 6 else -1) for at, x in enumerate(X)], 2)
    assert_gives(examples(signs, outputs=1), X, [1] * 6 + [0] * 4)
    with pytest.raises(InputError, match="not among the model's classes: '2'"):
        examples(td.DataLoader(ITEMS, 2), outputs=2).arrays()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (td.TensorDataset(X), "pairs"),
        (td.TensorDataset(X, Y, Y), "3 items"),
        (iter([]), "used up"),
        (iter(ITEMS), "single examples"),
        ([*ITEMS, (X[0, :3], 1)], "All need one shape"),
        ([(X, Y), (X, Y), (X[:, :3], Y)], r"row 20 .*shape \(3,\)"),
        (td.DataLoader(range(10), 4, collate_fn=lambda at: (X[at[1:]], Y[at[1:]])), "drops"),
        (Doubling(ITEMS, 4, drop_last=True), "drop_last"),
        ((1 / 0 for _ in "a"), "division by zero"),
        (X, "lone Tensor"),
        (None, "pair"),
    ],
)
def test_what_is_not_a_sample_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        examples(data, outputs=3).arrays()


def test_values_for_each_row_need_a_sampler_that_keeps_the_order():
    check_sampler_order("group", td.DataLoader(ITEMS, shuffle=True))
    check_sampler_order("group", td.DataLoader(ITEMS, sampler=td.SubsetRandomSampler([1, 4, 7])))
    for sampler in (td.SubsetRandomSampler([4, 1, 7]), [4, 1, 7]):
        with pytest.raises(InputError, match=r"group=.*Subset\(dataset, indices\)"):
            check_sampler_order("group", td.DataLoader(ITEMS, sampler=sampler))


def test_items_of_one_dataset_are_known_through_subsets_and_concatenations():
    for data in (td.Subset(ITEMS, [1, 2, 1]), td.ConcatDataset([ITEMS, td.Subset(ITEMS, [3])])):
        with pytest.raises(InputError, match=r"1 of the rows.*copied-rows"):
            open_sample(data)
    first, second = (open_sample(td.Subset(ITEMS, rows)) for rows in (range(6), range(4, 10)))
    assert np.isin(first.origins, second.origins).tolist() == [False] * 4 + [True] * 2
