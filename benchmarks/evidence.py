"""How often the checks on rows refuse honest simulated data.

python -m benchmarks.evidence [--runs 300] [--growth] [--tiny]
"""

import argparse
import time
from collections import Counter

import numpy as np
import pandas as pd

from genbound._base.notes import recomputing
from genbound._data.checks import check_rows
from genbound._data.sample import open_sample
from genbound._data.tables import FrameTable


def labelled(x, rng):
    x = pd.DataFrame(x).add_prefix("x")
    return x.assign(label=rng.integers(2, size=len(x)))


def collinear(rng, n):
    size = rng.lognormal(size=n)
    noise = 1 + 0.02 * rng.normal(size=(3, n))
    return labelled(np.c_[size, size**2, (size * noise).T], rng)


def sentences(rng, n):
    which = np.where(rng.random(n) < 0.1, rng.zipf(1.5, n), rng.integers(10**9, size=n))
    return labelled([f"this is message number {at} today" for at in which], rng)


def many_classes(rng, n):
    y = rng.integers(100, size=n)
    x = np.random.default_rng(0).normal(size=(100, 6))[y] + 0.02 * rng.normal(size=(n, 6))
    return pd.DataFrame(x).add_prefix("x").assign(label=y)


def mixed(rng, n):
    table = labelled(np.c_[rng.integers(18, 80, n), rng.poisson(2, n)], rng)
    table = table.assign(
        store_id=rng.integers(60, size=n), client=rng.choice(["web", "app", "tv"], n)
    )
    paid = np.where(rng.random(n) < 0.9, 0, rng.lognormal(size=n).round(2))
    return table.assign(
        paid=paid, town=rng.choice(list("abcdefg"), n), region_id=rng.integers(9, size=n)
    )


HONEST = {
    "one float": lambda rng, n: labelled(rng.normal(size=n), rng),
    "ten floats": lambda rng, n: labelled(rng.standard_t(2, size=(n, 10)), rng),
    "rounded floats": lambda rng, n: labelled(rng.normal(size=(n, 3)).round(1), rng),
    "small domain": lambda rng, n: labelled(rng.integers(3, size=(n, 4)), rng),
    "middling domain": lambda rng, n: labelled(rng.integers(2, size=(n, 11)), rng),
    "flags": lambda rng, n: labelled(np.c_[rng.lognormal(size=n), rng.random((n, 8)) < 0.4], rng),
    "collinear": collinear,
    "mixed table": mixed,
    "sentences": sentences,
    "many classes": many_classes,
}


def in_some_order(table, rng):
    """As drawn, or sorted by up to all of its columns."""
    keys = list(rng.permutation(table.columns)[: rng.choice([0, 1, 2, 99])])
    return table.sort_values(keys, ascending=list(rng.random(len(keys)) < 0.5)) if keys else table


def refusals(train, new):
    """The codes of all the evidence in labelled rows, unlabelled rows and their training data."""
    with recomputing() as evidence:
        train, pool = open_sample(train), open_sample(new.drop(columns="label"), labelled=False)
        check_rows(open_sample(new), train=train)
        check_rows(pool, train=train, like_train=True)
    return {note.code for note in evidence}


def growth(rows):
    """How the checks' time grows from `rows` scores with ids to ten times as many."""
    seconds = []
    for n in (rows, 10 * rows):
        rng = np.random.default_rng(0)
        frame = labelled(rng.random(n), rng).assign(id=rng.permutation(n))
        start = time.process_time()
        check_rows(FrameTable(frame, "the rows"), label="label", answers=["x0"])
        seconds.append(time.process_time() - start)
    small, large = seconds
    print(f"{rows:,} rows take {small:.2f} s. Ten times the rows: {large / small:.1f} times that.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300, help="for each kind of data")
    parser.add_argument("--growth", action="store_true", help="only time the checks")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    if arguments.growth or arguments.tiny:
        growth(1000 if arguments.tiny else 1_000_000)
    if arguments.growth:
        return
    runs, total = 1 if arguments.tiny else arguments.runs, Counter()
    for at, (name, draw) in enumerate(HONEST.items()):
        rng, tripped = np.random.default_rng(at), Counter()
        for _ in range(runs):
            sizes = rng.choice([60, 200, 700, 2500], 2)
            tripped.update(refusals(*(in_some_order(draw(rng, n), rng) for n in sizes)))
        print(f"{name}: {dict(tripped) or 'no refusal'} in {runs} runs", flush=True)
        total += tripped
    print(f"In all: {dict(total) or 'no refusal'} in {runs * len(HONEST):,} runs")


if __name__ == "__main__":
    main()
