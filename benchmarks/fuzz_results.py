"""Damage stored results, then open and draw them. Only an `InputError` may come of it."""

import argparse
import contextlib
import io
import json
import random
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import genbound
from genbound._analyze.result import comparison_page
from genbound._cli.ending import finish
from genbound._cli.stored import report
from genbound._results.figures import as_svg

SAMPLES = Path(__file__).resolve().parents[1] / "tests" / "samples"
NUMBERS = [0, 1, -1, 2, 0.5, -0.5, 1e-300, 5e-324, 1e15, 10**30, 1e299, -1e299, 1.7e308, 10**400]
TEXTS = [
    "",
    " ",
    "$x_1^{",
    "<b>&\\",
    "\x00\x1b[2J\n",
    "\ud800",
    "%s{0}",
    "é字" * 200,
    "error",
    "nan",
]
OTHERS = [None, True, [], {}, [[]], [None], {"": None}, "1e999", "-inf"]


def originals():
    """Each stored sample that is a result."""
    files = [
        file for file in sorted(SAMPLES.rglob("*.json")) if '"kind"' in file.read_text("utf-8")[:40]
    ]
    by_kind = {}
    for file in files:
        by_kind.setdefault(json.loads(file.read_bytes())["kind"], []).append(file)
    return list(by_kind.values())


def damage(document, rng):
    """Change one place in it, mostly to something of the same type, which gets further."""
    parent, key = document, rng.choice([key for key in document if key not in ("kind", "format")])
    while isinstance(inner := parent[key], dict | list) and inner and rng.random() < 0.85:
        parent, key = (
            inner,
            rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner))),
        )
    old, chance = parent[key], rng.random()
    if chance < 0.08:
        del parent[key]
    elif chance < 0.2:
        parent[key] = json.loads(json.dumps(rng.choice(OTHERS)))
    elif isinstance(old, list):
        parent[key] = rng.choice([[], old[:1], old[1:], old[::-1], old * 2, old[:1] * len(old)])
    elif isinstance(old, dict):
        parent[key] = {
            rng.choice([name, name, *TEXTS]): old[name] for name in old if rng.random() < 0.7
        }
    else:
        parent[key] = rng.choice(TEXTS if isinstance(old, str) else NUMBERS)


def damaged(file, rng):
    """The bytes of a result with a few places changed or, now and then, cut or overwritten."""
    document = json.loads(file.read_bytes())
    for _ in range(rng.choice([1, 1, 2, 3])):
        damage(document, rng)
    content = json.dumps(document).encode()
    if rng.random() < 0.05:
        at = rng.randrange(len(content))
        content = content[:at] + rng.choice([b"", rng.randbytes(1) + content[at + 1 :]])
    return content


def try_one(file, original, rng, drawn):
    """Open it, print it, and set it beside the original. Draw a figure with chance `drawn`."""
    result = genbound.load(file)
    repr(result)
    with contextlib.redirect_stdout(io.StringIO()):
        finish(
            report([file]), json=str(file.with_name("again.json")), latex=file.with_suffix(".tex")
        )
    beside = comparison_page({"damaged": result, "original": genbound.load(original)})
    plots = [*result._page().plots.values(), *result._page().on_request, *beside.plots.values()]
    if plots and rng.random() < drawn:
        as_svg(rng.choice(plots))
    if rng.random() < drawn / 20:
        with contextlib.redirect_stdout(io.StringIO()):
            finish(report([file, original]), html=file.with_suffix(".html"))
        result.save(file.with_suffix(rng.choice([".html", ".pdf"])))


def fuzz(seeds, drawn=1.0):
    """For each seed, whether its file was `opened` or `refused`, or else the traceback."""
    kinds = originals()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        file = Path(folder, "damaged.json")
        for seed in seeds:
            rng = random.Random(seed)
            original = rng.choice(rng.choice(kinds))
            file.write_bytes(damaged(original, rng))
            try:
                try_one(file, original, rng, drawn)
            except genbound.InputError:
                yield seed, "refused"
            except Exception:
                yield seed, traceback.format_exc()
            else:
                yield seed, "opened"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="the first file's")
    parser.add_argument("--drawn", type=float, default=1.0, help="the share that draw a figure")
    parser.add_argument("--tiny", action="store_true", help="two seconds")
    flags = parser.parse_args()
    end, tally, seen = time.monotonic() + (2 if flags.tiny else flags.seconds), {}, set()
    for seed, outcome in fuzz(range(flags.seed, sys.maxsize), flags.drawn):
        crashed = outcome not in ("opened", "refused")
        if crashed and (frames := outcome.rsplit("\n", 2)[0]) not in seen:
            seen.add(frames)
            print(f"Seed {seed}: {outcome}", flush=True)
        name = "crashed" if crashed else outcome
        tally[name] = tally.get(name, 0) + 1
        if time.monotonic() > end:
            break
    print(", ".join(f"{count:,} {name}" for name, count in tally.items()))
    sys.exit("crashed" in tally)
