"""`train`: from data to an ONNX model and its initialisation."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from genbound._base.errors import InputError, argument, blame, check_count
from genbound._base.files import PathLike, check_outputs, write_pair
from genbound._base.notes import Note
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._data.checks import unscaled_bytes
from genbound._data.examples import Examples, bind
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
from genbound._train.recipe import TrainingRecipe, build, train_arrays
from genbound._train.result import Training

_MOST_EPOCHS = 10**6
_LARGEST_SETTING = 1e30  # It must fit a float32.


def train(
    train: Any,
    *,
    out: PathLike,
    arch: str = "mlp",
    regularize: str = "none",
    strength: float | None = None,
    penalty: str | None = None,
    limit: float | None = None,
    bound: str | None = None,
    normalize: bool = False,
    features: PathLike | None = None,
    no_bias: bool = False,
    epochs: int = 10,
    batch_size: int = 128,
    optimizer: str = "adam",
    lr: float = 1e-3,
    weight_decay: float | None = None,
    test: Any = None,
    label: str | None = None,
    classes: str | Sequence[Any] | None = None,
    layout: str | None = None,
    scale: float | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    encoding: str | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Training:
    """Train a classifier, and write it as `NAME.onnx` and its initialisation as `NAME.init.onnx`.

    Args:
        train: The data, in any form that `analyze` takes. It is held in memory.
        out: The model's path, ending in `.onnx`.
        arch: `linear`, `mlp`, `mlp:600,600`, `cnn`, `cnn:32,64` or `file.py:factory`.
        regularize: `none`, `l1`, `l2`, `spectral`, `projection` or `bound`.
        strength: The penalty's weight; for `projection`, one over the logit scale.
        penalty: For `spectral`: `sum`, `log-lipschitz` or `log-complexity`.
        limit: For `projection`: the largest operator norm of a layer, 1 if left out.
        bound: For `bound`: `pac-bayes-sharpness`, `frobenius`, `pac-bayes-margin` or `covering`.
            Two classes get `frobenius`. More get the first, with at most one hidden layer and no
            `strength`, and otherwise `covering`.
        normalize: Begin the model by centring each example and scaling it to norm 1.
        features: Fixed features to put before the layers, or a frozen backbone: `hf:NAME` or a
            folder.
        no_bias: Layers without biases.
        epochs: Passes over the data, at most a million.
        batch_size: The most examples in a step.
        optimizer: `adam`, `adamw`, or `sgd` with momentum 0.9.
        lr: The learning rate, which falls to zero along a cosine.
        weight_decay: If left out, 0.01 for `adamw` and otherwise 0.
        test: Data on which to measure the error at the end.
        label: A table's label column.
        classes: The labels in output order.
        layout: How images are stored: `nchw` or `nhwc`.
        scale: With `mean` and `std`, the model begins with (x·scale − mean)/std, fixed in advance.
        mean: One number, or one for each channel or column.
        std: Likewise.
        encoding: That of a text file, if it is not UTF-8.
        seed: Seeds the initialisation, the order of the examples and dropout.
        device: `cpu` or `cuda`.

    Raises:
        InputError: The data or an argument is at fault, or training diverged.
    """
    recipe = TrainingRecipe(
        arch=arch,
        features=None if features is None else os.fspath(features),
        no_bias=no_bias,
        normalize=normalize,
        regularize=regularize,
        strength=strength,
        penalty=penalty,
        limit=limit,
        bound=bound,
        epochs=epochs,
        batch_size=batch_size,
        optimizer=optimizer,
        lr=lr,
        weight_decay=usual_decay(optimizer) if weight_decay is None else weight_decay,
        seed=seed,
        device=str(device),
    )
    recipe.check_used()
    _check_limits(recipe)
    start, code = init_path(out), zoo.parse(arch).file
    _check_outputs(out, train, test, code, features)
    read = partial(open_sample, label=label, layout=layout, encoding=encoding)
    sample = read(train, name="the training data")
    other = None if test is None else read(test, name="the test data")
    samples = [sample] if other is None else [sample, other]
    preprocessing, settings, record = Preprocessing.parse(scale, mean, std), asdict(recipe), None
    if recipe.features and is_backbone(recipe.features):
        check_own_preprocessing(recipe.features, preprocessing)
        backbone = open_backbone(recipe.features, sample, recipe.device)
        sample, other = backbone.apply(sample), other and backbone.apply(other)
        recipe, record = replace(recipe, features=None), backbone.record
    examples = bind(
        sample,
        input_shape=sample.natural_shape,
        outputs=None,
        classes=classes,
        preprocessing=preprocessing,
    )
    tested = None if other is None else examples.alike(other)

    # The untrained model meets the exporter and the test data first, so that no fault waits.
    model = build(recipe, examples.input_shape, len(examples.classes))
    initial = _file(model, examples, recipe, record)
    if tested is not None:
        tested.digest()
    with blame(f"Cannot train {arch}") if code else nullcontext():
        losses = train_arrays(*examples.arrays(), len(examples.classes), recipe, model=model).losses
    write_pair((start, initial), (out, _file(model, examples, recipe, record)))

    predictor = open_predictor(out, samples)
    answers = [evaluate(predictor, rows) for rows in samples]
    return Training(
        genbound_version=__version__,
        model=str(out),
        init=str(start),
        label=sample.label and printable(sample.label),
        settings=settings,
        classes=examples.classes,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        nonzero_parameters=sum(int(parameter.count_nonzero()) for parameter in model.parameters()),
        losses=tuple(losses),
        train=_counts(answers[0]),
        test=None if tested is None else _counts(answers[1]),
        warnings=(
            *dict.fromkeys([*examples.notes, *(tested.notes if tested else ())]),
            *(
                ()
                if normalize or scale is not None
                else unscaled_bytes(examples.sample, examples.preprocessing)
            ),
            *_collapse(answers[0], recipe),
        ),
    )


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
    )


def _check_limits(recipe: TrainingRecipe) -> None:
    check_count(argument("epochs"), recipe.epochs, 0, _MOST_EPOCHS)
    for name in ("lr", "weight_decay", "strength", "limit"):
        if (getattr(recipe, name) or 0) > _LARGEST_SETTING:
            raise InputError(f"{argument(name)} must be at most {_LARGEST_SETTING:g}.")


def _check_outputs(out: PathLike, *inputs: object) -> None:
    paths = [x for x in inputs if isinstance(x, str | os.PathLike) and x]
    check_outputs(out, init_path(out), inputs=paths)


def _counts(answers: Answers) -> Counts:
    return Counts(answers.n, int(answers.errors.sum()))


def _collapse(answers: Answers, recipe: TrainingRecipe) -> tuple[Note, ...]:
    if answers.wrong.mean() < 0.8 * (1 - 1 / len(answers.classes)):
        return ()
    remedy = (
        f"Train for more {argument('epochs')}, try another {argument('lr')}, or scale the inputs "
        "to about 1."
    )
    if recipe.regularize != "none":
        remedy += f" The regulariser may also be too strong: give a small {argument('strength')}."
    return (Note("near-chance", f"The model is little better than guessing. {remedy}"),)
