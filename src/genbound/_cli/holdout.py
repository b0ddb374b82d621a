"""The commands for held-out data: `holdout` and `plan`."""

import contextlib
from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument

import genbound
from genbound._base.options import DataOptions, Options, entry_point
from genbound._cli.ending import Gated
from genbound._cli.flags import flag, keywords

_ANSWERS, _GATE, _ROWS = "The model's answers", "What to prove", "How the rows were sampled"
_RIVAL = "A second model, or a second file"
_SIZE, _DRAW = "How many rows", "Which rows"


@entry_point()
def holdout(  # type: ignore[misc]
    data: Annotated[
        Path | None,
        Argument(
            metavar="DATA", help="Test data that was not used to train, tune or select the model."
        ),
    ] = None,
    model: Annotated[Path | None, flag(_ANSWERS, "The model's file.")] = None,
    prediction: Annotated[
        str | None, flag(_ANSWERS, "The column of predictions, or a second file of them.")
    ] = None,
    score: Annotated[
        str | None, flag(_ANSWERS, "The column of scores, or a second file of them.")
    ] = None,
    threshold: Annotated[
        str | None,
        flag(
            _ANSWERS,
            "A score above this means the class --positive. 'choose' picks a threshold that meets "
            "the rules.",
        ),
    ] = None,
    value: Annotated[
        str | None, flag(_ANSWERS, "A column that grades each answer, such as pass flags.")
    ] = None,
    range: Annotated[
        str | None, flag(_ANSWERS, "The least and greatest possible --value. By default, 0,1.")
    ] = None,
    errors: Annotated[
        int | None, flag(_ANSWERS, "In place of DATA: how many answers were wrong.")
    ] = None,
    samples: Annotated[
        int | None, flag(_ANSWERS, "With --errors: how many answers there were.")
    ] = None,
    metrics: Annotated[
        list[str] | None,
        flag(
            _GATE,
            "error, accuracy, balanced-error, recall[CLASS], precision[CLASS], "
            "false-positive-rate[CLASS], f1[CLASS], macro-f1, auc, top-error[K], within[T], "
            "absolute-error[CAP], robust-error[RADIUS] or mean. Add -difference to compare two "
            "models, or -gap to compare subgroups. Repeat it for several.",
            "--metric",
        ),
    ] = None,
    require: Annotated[
        list[str] | None,
        flag(
            _GATE,
            "Exit with status 1 unless this is proved: a highest error, as in 0.05, or a rule like "
            "'recall[CLASS]>=0.7'. Repeat it for several.",
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        flag(_GATE, "Also bound each subgroup of this column. Repeat it for several columns."),
    ] = None,
    subgroups: Annotated[
        str | None, flag(_GATE, "Bound only these values of --by, as in F,M.")
    ] = None,
    strict: Annotated[
        bool, flag(_GATE, "Also exit with status 1 on any warning or --assume.", "--strict")
    ] = False,
    delta: Annotated[float, flag(_GATE, "The chance that any bound may fail.")] = 0.05,
    against: Annotated[
        str | None,
        flag(_RIVAL, "A model to compare with: its file, its column, or a file of its answers."),
    ] = None,
    against_threshold: Annotated[
        float | None, flag(_RIVAL, "The second model's threshold, if it differs.")
    ] = None,
    id: Annotated[
        list[str] | None,
        flag(_RIVAL, "The column that joins a second file to DATA. Repeat it for several."),
    ] = None,
    answer_column: Annotated[
        str | None, flag(_RIVAL, "The column of the second file that holds the answers.")
    ] = None,
    where: Annotated[
        list[str] | None, flag(_ROWS, "Use only the rows that match, as in split=test.")
    ] = None,
    group: Annotated[
        str | None,
        flag(_ROWS, "The column that ties rows together, such as a patient's or a question's id."),
    ] = None,
    shares: Annotated[
        str | None,
        flag(_ROWS, "The true class shares, if DATA was sampled by class: bad=0.03,good=0.97."),
    ] = None,
    judge: Annotated[
        str | None,
        flag(_ROWS, "A column of automatic verdicts. Then only a random sample needs labels."),
    ] = None,
    sequential: Annotated[
        bool, flag(_ROWS, "Allow adding rows and looking again, at any time.", "--sequential")
    ] = False,
    tries: Annotated[int, flag(_ROWS, "How many models are tried on these rows.")] = 1,
    train: Annotated[
        Path | None, flag(_ROWS, "The training data, to check that it shares no rows with DATA.")
    ] = None,
    seed: Annotated[int, flag("Model", "Seeds a model that draws random numbers.")] = 0,
    out: Annotated[
        Path | None, flag("Output", "Store a record in this folder, for verify to recompute.")
    ] = None,
    **options: Unpack[Options],
) -> Gated:
    """Bound a model's error, recall, AUC or other metric from test data, and gate on it."""
    given = keywords(locals())
    with contextlib.suppress(TypeError, ValueError):  # holdout says what is wrong with other text.
        given["threshold"] = float(given["threshold"])
    from genbound._holdout.result import missed

    result = genbound.holdout(**given)
    return Gated(result, missed(result))


@entry_point(without=("classes", "drop", "layout", "rotate", "scale", "mean", "std", "assume"))
def plan(
    data: Annotated[
        Path | None, Argument(metavar="DATA", help="A table of unlabelled rows to draw from.")
    ] = None,
    metric: Annotated[
        str | None, flag(_SIZE, "What is to be proved, as in 'recall[CLASS]'. By default, error.")
    ] = None,
    expect: Annotated[float | None, flag(_SIZE, "The value you believe the metric has.")] = None,
    require: Annotated[float | None, flag(_SIZE, "The limit that must be proved.")] = None,
    share: Annotated[
        float | None,
        flag(_SIZE, "For a metric of one class, that class's share of all rows, as in 0.03."),
    ] = None,
    other_metrics: Annotated[int, flag(_SIZE, "How many more metrics holdout will bound.")] = 0,
    subgroups: Annotated[int | None, flag(_SIZE, "How many subgroups --by will have.")] = None,
    power: Annotated[float, flag(_SIZE, "The chance of passing that you want.")] = 0.9,
    delta: Annotated[float, flag(_SIZE, "The chance that the bound may fail.")] = 0.05,
    tries: Annotated[int, flag(_SIZE, "How many models will be tried on the same rows.")] = 1,
    budget: Annotated[int | None, flag(_DRAW, "How many rows you will label.")] = None,
    prediction: Annotated[str | None, flag(_DRAW, "The column with one model's answers.")] = None,
    against: Annotated[
        str | None,
        flag(_DRAW, "A second model's answers. Only rows on which the two differ are drawn."),
    ] = None,
    out: Annotated[
        Path | None,
        flag(_DRAW, "The .csv or .xlsx file to write, with a blank column that --label names."),
    ] = None,
    **options: Unpack[DataOptions],
) -> object:
    """Say how many labelled rows it takes to prove a limit, or draw the rows to label."""
    return genbound.plan(**keywords(locals()))
