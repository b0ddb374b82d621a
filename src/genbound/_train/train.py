"""`train`: from data to an ONNX model and its initialisation."""

import os
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from genbound._base.errors import InputError, argument, check_count, check_positive, reraise
from genbound._base.files import PathLike, check_outputs, write_pair
from genbound._base.notes import Note, assumed, recomputing, settle
from genbound._base.options import Options, entry_point
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._data.checks import check_rows, unscaled_bytes
from genbound._data.examples import Examples, bind
from genbound._data.rows import Sample
from genbound._data.sample import open_sample
from genbound._data.shaping import Preprocessing
from genbound._models.evaluation import Answers, evaluate
from genbound._models.model import BackboneRecord
from genbound._models.predictor import open_predictor
from genbound._models.torch import zoo
from genbound._models.torch.backbones import check_own_preprocessing, is_backbone, open_backbone
from genbound._network.onnx_writer import to_onnx
from genbound._results.result import Counts
from genbound._train.loop import usual_decay
from genbound._train.recipe import TrainingRecipe, build, train_arrays, usual_settings
from genbound._train.result import Training

_MOST_EPOCHS = 10**6
_LARGEST_SETTING = 1e30  # It must fit a float32.


@entry_point(without=("weights", "trust", "input_shape", "output", "threshold", "positive"))
def train(
    train: Any,
    *,
    out: PathLike,
    test: Any = None,
    radius: float | None = None,
    regularize: str = "none",
    strength: float | None = None,
    penalty: str | None = None,
    limit: float | None = None,
    bound: str | None = None,
    normalize: bool = False,
    epochs: int | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    seed: int = 0,
    device: str = "cpu",
    **options: Unpack[Options],
) -> Training:
    """Train a classifier, and write it as `NAME.onnx` and its initialisation as `NAME.init.onnx`.

    Args:
        train: The data, in any form that `analyze` takes. It is held in memory.
        out: The model's path, ending in `.onnx`.
        test: Data on which to measure the error at the end.
        radius: Train for a small `robust-error[radius]`. It is an ℓ₂ distance between inputs as
            they are stored, and works best with an orthogonal `arch`.
        regularize: `none`, `l1`, `l2`, `spectral`, `projection` or `bound`.
        strength: The penalty's weight; for `projection`, one over the logit scale.
        penalty: For `spectral`: `sum`, `log-lipschitz` or `log-complexity`.
        limit: For `projection`: the largest operator norm of a layer, 1 if left out.
        bound: For `bound`: `pac-bayes-sharpness`, `frobenius`, `pac-bayes-margin` or `covering`.
            Two classes get `frobenius`. More get the first, with at most one hidden layer and no
            `strength`, and otherwise `covering`.
        normalize: Begin the model by centring each example and scaling it to norm 1.
        epochs: Passes over the data: 10 if left out, or 20 for an orthogonal network.
        batch_size: The most examples in a step: 128, or up to 500 for an orthogonal network.
        optimizer: `adam`, `adamw`, `sgd` with momentum 0.9, or `muon`. If left out it is `adam`,
            or `muon` for an orthogonal network.
        lr: The largest learning rate: 0.001, or 0.01 for an orthogonal network.
        weight_decay: If left out, 0.01 for `adamw` and otherwise 0.
        seed: Seeds the initialisation, the order of the examples and dropout.
        device: `cpu` or `cuda`.
        **options: The options for reading data, and `arch` (`mlp` if left out), `features` and
            `no_bias`. `scale`, `mean` and `std` become the model's first steps.

    Raises:
        InputError: The data or an argument is at fault, or training diverged.
    """
    arch, features = options.get("arch") or "mlp", options.get("features")
    start, code = init_path(out), zoo.parse(arch).file
    paths = [x for x in (train, test, code, features) if isinstance(x, str | os.PathLike) and x]
    check_outputs(out, start, inputs=paths)
    samples = [open_sample(train, options, name="the training data")]
    given = {"epochs": epochs, "batch_size": batch_size, "optimizer": optimizer, "lr": lr}
    chosen = usual_settings(arch, samples[0].n)
    chosen.update((name, value) for name, value in given.items() if value is not None)
    recipe = TrainingRecipe(
        arch=arch,
        features=None if features is None else os.fspath(features),
        no_bias=options.get("no_bias", False),
        normalize=normalize,
        regularize=regularize,
        strength=strength,
        penalty=penalty,
        limit=limit,
        bound=bound,
        weight_decay=usual_decay(optimizer or "") if weight_decay is None else weight_decay,
        seed=seed,
        device=str(device),
        **chosen,
    )
    _check_settings(recipe, radius)
    notes: tuple[Note, ...] = ()
    if test is not None:
        label = samples[0].label
        samples.append(
            open_sample(test, options | {"label": label}, name="the test data", main=False)
        )
        notes = check_rows(samples[1], train=samples[0])
    settle()

    examples, backbone = _as_examples(samples, recipe, options)
    settings = asdict(recipe) | {"radius": radius}
    recipe = replace(recipe, features=None) if backbone else recipe
    model = build(recipe, examples[0].input_shape, len(examples[0].classes))
    # The untrained model is exported first, so that a fault in that shows before the long work.
    initial = _file(model, examples[0], recipe, backbone)
    steps = examples[0].preprocessing
    scaled = radius and radius * abs(steps.scale) / min(steps.std)
    x, y = examples[0].arrays()
    settle()
    with reraise(f"Cannot train {arch}") if code else nullcontext():
        trained = train_arrays(x, y, len(examples[0].classes), recipe, model=model, radius=scaled)
    write_pair((start, initial), (out, _file(model, examples[0], recipe, backbone)))

    # What the new model answers is only reported. A refusal could not take back its files.
    with recomputing():
        predictor = open_predictor(out, samples)
        answers = [evaluate(predictor, sample) for sample in samples]
    notes += tuple(note for part in examples for note in part.notes)
    if not (normalize or recipe.orthogonal):
        notes += unscaled_bytes(examples[0].sample, steps)
    return Training(
        genbound_version=__version__,
        model=str(out),
        init=str(start),
        label=samples[0].label and printable(samples[0].label),
        settings=settings,
        classes=examples[0].classes,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        nonzero_parameters=sum(int(parameter.count_nonzero()) for parameter in model.parameters()),
        losses=tuple(trained.losses),
        train=_counts(answers[0]),
        test=None if test is None else _counts(answers[1]),
        warnings=(*dict.fromkeys(notes), *_near_chance(answers[0], recipe)),
        assumed=assumed(),
    )


def _as_examples(
    samples: list[Sample], recipe: TrainingRecipe, options: Options
) -> tuple[list[Examples], BackboneRecord | None]:
    """The samples as the new layers take them, which is after the backbone if there is one."""
    steps = Preprocessing.parse(options.get("scale"), options.get("mean"), options.get("std"))
    record = None
    if recipe.features and is_backbone(recipe.features):
        check_own_preprocessing(recipe.features, steps)
        backbone = open_backbone(recipe.features, samples[0], recipe.device)
        samples, record = [backbone.apply(sample) for sample in samples], backbone.record
    first = bind(
        samples[0],
        input_shape=samples[0].natural_shape,
        outputs=None,
        classes=options.get("classes"),
        preprocessing=steps,
    )
    others = [first.alike(sample) for sample in samples[1:]]
    for other in others:
        other.digest()  # This reads every test row now, so that a bad one shows before training.
    return [first, *others], record


def init_path(out: PathLike) -> Path:
    """Where the initialisation of the model `out` goes."""
    if Path(out).suffix.lower() != ".onnx":
        raise InputError(f"{argument('out')} must name an .onnx file, as in model.onnx, not {out}.")
    return Path(out).with_suffix(".init.onnx")


def _file(
    model: nn.Module, examples: Examples, recipe: TrainingRecipe, backbone: BackboneRecord | None
) -> bytes:
    return to_onnx(
        model,
        examples.input_shape,
        preprocessing=examples.preprocessing,
        classes=examples.classes,
        columns=examples.columns,
        fixed=int(recipe.features is not None),
        backbone=backbone,
        regularize=recipe.regularize,
    )


def _check_settings(recipe: TrainingRecipe, radius: float | None) -> None:
    recipe.check_used()
    check_count(argument("epochs"), recipe.epochs, 0, _MOST_EPOCHS)
    for name in ("lr", "weight_decay", "strength", "limit"):
        if (getattr(recipe, name) or 0) > _LARGEST_SETTING:
            raise InputError(f"{argument(name)} must be at most {_LARGEST_SETTING:g}.")
    if radius is None:
        return
    check_positive(argument("radius"), radius)
    if recipe.regularize != "none":
        raise InputError(
            f"{argument('radius')} sets the whole loss. Leave out {argument('regularize')}."
        )
    if recipe.features or recipe.normalize:
        flag = argument("features") if recipe.features else argument("normalize")
        raise InputError(
            f"No radius can be certified through {flag}, because that step has no known Lipschitz "
            "constant. Leave it out."
        )


def _counts(answers: Answers) -> Counts:
    return Counts(answers.n, int(answers.errors.sum()))


def _near_chance(answers: Answers, recipe: TrainingRecipe) -> tuple[Note, ...]:
    if answers.wrong.mean() < 0.8 * (1 - 1 / len(answers.classes)):
        return ()
    remedy = (
        f"Train for more {argument('epochs')}, try another {argument('lr')}, or scale the inputs "
        "to about 1."
    )
    if recipe.regularize != "none":
        remedy += f" The regulariser may also be too strong: give a small {argument('strength')}."
    return (Note("near-chance", f"The model is little better than guessing. {remedy}"),)
