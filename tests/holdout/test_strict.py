"""`strict` fails on copies, and not on rows that repeat by chance."""

import numpy as np
import pandas as pd
import pytest

from genbound import holdout
from genbound._data.checks import copied_from_train, copied_rows


def voided(data, **asked):
    return holdout(data, label="loan", strict=True, **asked).voided_by


def test_the_training_file_is_not_held_out(cli, train, scored, tmp_path):
    scored.to_csv(tmp_path / "held.csv", index=False)
    scored.drop(columns=["p", "s"]).to_csv(tmp_path / "same.csv", index=False)
    train.to_csv(tmp_path / "train.csv", index=False)
    flags = ["holdout", tmp_path / "held.csv", "--label", "loan", "--prediction", "p", "--train"]
    assert cli(*flags, tmp_path / "train.csv", "--strict").status == 0
    assert cli(*flags, tmp_path / "same.csv").status == 0
    run = cli(*flags, tmp_path / "same.csv", "--strict", "--require", 0.5)
    assert run.status == 1 and "copied-from-train" in run.err


def test_copies_among_a_models_rows(train, held, pipeline):
    assert voided(held, model=pipeline, train=train) == ()
    leaked = pd.concat([held, train.sample(30, random_state=0)])
    assert voided(leaked, model=pipeline, train=train) == ("copied-from-train",)
    pairs = [(x[["income", "job"]], x.loan) for x in (leaked, train)]
    assert voided(pairs[0], model=pipeline, train=pairs[1]) == ("copied-from-train",)
    doubled = pd.concat([held.assign(id=np.arange(800) * 3)] * 2)
    assert voided(doubled, model=pipeline) == ("copied-rows",)
    assert voided(doubled, model=pipeline, group="id", train=train) == ()
    patients = train.assign(id=np.arange(1000) * 7)
    assert voided(doubled, model=pipeline, group="id", train=patients) == ("shared-groups",)


def test_a_predictions_file_is_compared_by_its_ids_or_its_labels(train):
    def predictions(rows):
        return rows.drop(columns=["income", "job"]).assign(p="good")

    keyed = train.rename_axis("id").reset_index()
    leaked, fresh = predictions(keyed[500:700]), predictions(keyed[800:])
    for columns in (["id", "loan", "p"], ["id", "sex", "loan", "p"]):
        assert voided(leaked[columns], prediction="p", train=keyed) == ("copied-from-train",)
        assert voided(fresh[columns], prediction="p", train=keyed[:800]) == ()
    assert voided(fresh.assign(id=range(200)), prediction="p", train=keyed[:800]) == ()
    bare = predictions(train)[["loan", "p"]]
    assert voided(bare, prediction="p", train=train) == ("copied-from-train",)
    assert voided(bare[::-1], prediction="p", train=train) == ()


def test_groups_that_could_not_be_compared_are_said_to_be(scored, train):
    result = holdout(scored, label="loan", prediction="p", group=np.arange(800), train=train)
    assert "groups-not-compared" in {note.code for note in result.warnings}


def test_a_voided_record_meets_no_requirement(cli, scored, tmp_path):
    scored.to_csv(held := tmp_path / "held.csv", index=False)
    holdout(held, label="loan", prediction="p", train=held, strict=True, out=tmp_path / "record")
    flags = ["verify", tmp_path / "record", "--holdout", held, "--train", held]
    assert (cli(*flags).status, cli(*flags, "--require", 0.9).status) == (0, 1)


def test_a_predictions_file_may_repeat(scored, train):
    doubled = pd.concat([scored[["loan", "s"]]] * 2)
    result = holdout(doubled, label="loan", score="s", threshold=0.5, strict=True, train=train)
    assert result.passed and [note.code for note in result.warnings] == ["train-not-compared"]


@pytest.mark.parametrize("domain", [2, 30, 1000, 30_000, 10**6])
@pytest.mark.parametrize("sizes", [(20, 20), (3000, 3000), (10_000, 200)])
def test_independent_draws_from_any_domain_are_no_copies(domain, sizes):
    rng = np.random.default_rng(0)
    for _ in range(10):
        for draw in (lambda n: rng.integers(0, domain, n), lambda n: rng.zipf(1.3, n) % domain):
            train, held = (draw(n).astype(np.uint64) for n in sizes)
            assert copied_from_train(train, held, "") == copied_rows(train, "") == ()


def test_adults_honest_split_passes(shared):
    train, test = (shared / "data" / f"adult_{part}.csv" for part in ("train", "test"))

    def model(rows):
        return np.where(rows["capital_gain"] > 5000, ">50K", "<=50K")

    result = holdout(test, model=model, label="income", train=train, strict=True)
    assert result.passed and {"shared-rows", "repeated-rows"} <= {x.code for x in result.warnings}
    assert not holdout(train, model=model, label="income", train=train, strict=True).passed
