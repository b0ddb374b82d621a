"""`train`: from data to an ONNX model and its initialisation."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack, get_type_hints

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, check_choice, check_positive, reraise
from genbound._base.files import PathLike, check_outputs, write_pair
from genbound._base.notes import Note, assumed, recomputing, settle
from genbound._base.options import Options, TrainingOptions, entry_point
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._data.checks import check_rows, unscaled_bytes
from genbound._data.examples import Examples, Preprocessing, bind
from genbound._data.rows import Sample
from genbound._data.sample import open_sample
from genbound._models.answers import Answers
from genbound._models.evaluation import evaluate
from genbound._models.model import check_own_preprocessing
from genbound._models.predictor import open_predictor
from genbound._models.torch import zoo
from genbound._models.torch.backbones import Backbone, is_backbone, open_backbone
from genbound._network.margins import class_logits
from genbound._network.normalize import Normalize
from genbound._network.onnx_writer import to_onnx
from genbound._train.loop import Loss, Settings, cross_entropy, fit, usual_decay
from genbound._train.losses import BOUNDS, BoundLoss, RobustLoss, fit_orthogonal
from genbound._train.regularizers import PENALTIES, SpectralPenalty, SpectralProjection
from genbound._train.result import Training
from genbound.theory._sharpness import SHARPNESS

REGULARIZERS = ("none", "l1", "l2", "spectral", "projection", "bound")
_STRENGTHS = {"l1": 1e-5, "l2": 1e-4, "spectral": 0.01, "projection": 1 / 16, "covering": 0.05}


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Settings):
    """A model and how to train it. Making one checks every value and runs nothing.

    `strength` multiplies the penalty; for `projection` it is one over the logit scale.
    """

    arch: str = "mlp"
    features: str | None = None
    no_bias: bool = False
    normalize: bool = False
    regularize: str = "none"
    strength: float | None = None
    penalty: str | None = None
    limit: float | None = None
    bound: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("regularizer", self.regularize, REGULARIZERS)
        if self.orthogonal and self.regularize != "none":
            raise InputError(
                f"The norms of an orthogonal network are fixed. Leave out {argument('regularize')}."
            )
        if self.strength is not None:
            check_positive("strength", self.strength, or_zero=self.regularize != "projection")
        if self.penalty is not None:
            check_choice("penalty", self.penalty, PENALTIES)
        if self.limit is not None:
            check_positive("limit", self.limit)
        if self.bound is not None:
            check_choice("bound", self.bound, BOUNDS)

    @property
    def orthogonal(self) -> bool:
        """Whether the architecture is one whose layers are kept orthogonal."""
        return zoo.parse(self.arch).family in zoo.ORTHOGONAL


RECIPE_KEYS = {key: kind for key, kind in get_type_hints(TrainingRecipe).items() if key != "device"}


def train_model(
    model: nn.Module,
    x: ArrayLike | Tensor,
    y: ArrayLike | Tensor,
    classes: int,
    recipe: TrainingRecipe,
    radius: float | None = None,
    **options: Any,
) -> list[float]:
    """Train the result of `build` in place, leave it on the CPU, and return each epoch's loss.

    With a `radius`, in the units of `x`, the loss is the robust one. `fit` gets the `options`.
    """
    inputs, labels = torch.as_tensor(x, dtype=torch.float32), torch.as_tensor(y, dtype=torch.int64)
    body = model.to(recipe.device)
    # The zoo puts fixed features and normalisation first. They are computed once, not each epoch.
    if fixed := (recipe.features is not None) + recipe.normalize:
        assert isinstance(model, nn.Sequential)
        front, body = model[:fixed], model[fixed:]
        with torch.no_grad():
            inputs = torch.cat([front(rows.to(recipe.device)) for rows in inputs.split(256)])
    if recipe.orthogonal:
        losses = fit_orthogonal(body, inputs, labels, radius or 0, recipe, **options)
    else:
        loss, projection = _objective(recipe, body, inputs, classes, radius)
        losses = fit(body, inputs, labels, recipe, loss=loss, after_step=projection, **options)
        if projection is not None and losses:
            projection(proven=True)
    model.cpu().eval()
    return losses


def usual_settings(arch: str, rows: int) -> dict[str, Any]:
    """How to optimise this architecture, where that differs from the defaults of `Settings`."""
    if zoo.parse(arch).family not in zoo.ORTHOGONAL:
        return {}
    # A step has a large cost that does not depend on the batch, so batches are large.
    batch_size = min(500, max(16, rows // 100))
    return {
        "epochs": 20,
        "batch_size": batch_size,
        "optimizer": "muon",
        "lr": 0.01,
        "schedule": "one-cycle",
    }


def build(recipe: TrainingRecipe, shape: tuple[int, ...], classes: int) -> nn.Module:
    """The recipe's untrained model, in eval mode, checked against the data's shape and classes."""
    model = zoo.build(
        recipe.arch,
        shape,
        classes,
        features=recipe.features,
        bias=not recipe.no_bias,
        normalize=Normalize() if recipe.normalize else None,
        seed=recipe.seed,
    )
    with reraise(f"{recipe.arch} does not run on examples of shape {shape}"), torch.no_grad():
        outputs = class_logits(model.float().eval()(torch.zeros(2, *shape))).shape[1]
    if outputs != classes:
        raise InputError(
            f"{recipe.arch} has {outputs} classes, but the data has {classes}. List all the labels "
            f"with {argument('classes')}, or change the model."
        )
    return model


def _objective(
    recipe: TrainingRecipe, model: nn.Module, x: Tensor, classes: int, radius: float | None
) -> tuple[Loss | None, SpectralProjection | None]:
    """The loss, unless it is plain cross-entropy, and the projection that follows each step."""
    shape, name, steps = tuple(x.shape[1:]), recipe.regularize, recipe.steps(len(x))
    if radius is not None:
        return RobustLoss(model, shape, radius, warmup=steps), None
    if name == "none":
        return None, None
    if name == "bound":
        bound = recipe.bound or _usual_bound(recipe, classes)
        # For sharpness, distances from zero shrink the random start, which would act as noise.
        init = None if bound == SHARPNESS and not zoo.parse(recipe.arch).file else deepcopy(model)
        trade = _STRENGTHS.get(bound) if recipe.strength is None else recipe.strength
        return BoundLoss(
            model, shape, len(x), bound=bound, init=init, strength=trade, warmup=steps // 4
        ), None
    strength = _STRENGTHS[name] if recipe.strength is None else recipe.strength
    if name == "projection":
        held = SpectralProjection(model, shape, limit=recipe.limit or 1, logit_scale=1 / strength)
        return lambda x, y: cross_entropy(held.logit_scale * model(x), y), held
    if name == "spectral":
        norms = SpectralPenalty(model, shape, penalty=recipe.penalty or "sum", init=deepcopy(model))
        return lambda x, y: cross_entropy(model(x), y) + strength * norms(), None

    def penalised(x: Tensor, y: Tensor) -> Tensor:
        """The usual L1 or L2 penalty: on matrices and kernels, not on biases or BatchNorm."""
        weights = (parameter for parameter in model.parameters() if parameter.ndim > 1)
        sizes = map(torch.abs if name == "l1" else torch.square, weights)
        return cross_entropy(model(x), y) + strength * sum(size.sum() for size in sizes)

    return penalised, None


def _usual_bound(recipe: TrainingRecipe, classes: int) -> str:
    """The default bound. On many classes, sharpness beats guessing only for shallow networks."""
    if classes == 2:
        return "frobenius"
    arch = zoo.parse(recipe.arch)
    shallow = arch.family == "linear" or (arch.family == "mlp" and len(arch.widths or ()) == 1)
    return SHARPNESS if shallow and recipe.strength is None else "covering"


_REGULARIZER_OF = {"penalty": "spectral", "limit": "projection", "bound": "bound"}
# The last four must fit a float32.
_LARGEST = {"epochs": 10**6, "lr": 1e30, "weight_decay": 1e30, "strength": 1e30, "limit": 1e30}


@entry_point(without=("weights", "trust", "input_shape", "output", "threshold", "positive"))
def train(
    train: Any,
    *,
    out: PathLike,
    test: Any = None,
    radius: float | None = None,
    seed: int = 0,
    device: str = "cpu",
    **options: Unpack[TrainingOptions],
) -> Training:
    """Train a classifier, and write it as `NAME.onnx` and its initialisation as `NAME.init.onnx`.

    Args:
        train: The data, in any form that `analyze` takes. It is held in memory.
        out: The model's path, ending in `.onnx`.
        test: Data on which to measure the error at the end.
        radius: Train for a small `robust-error[radius]`. It is an ℓ₂ distance between inputs as
            they are stored, and works best with an orthogonal `arch`.
        seed: Seeds the initialisation, the order of the examples and dropout.
        device: `cpu` or `cuda`.
        **options: The options for reading data, and those that `genbound train --help` explains:
            `arch` (`mlp` if left out), `features`, `no_bias` and `normalize` for the network;
            `regularize`, `strength`, `penalty`, `limit` and `bound` for the loss; and `epochs`,
            `batch_size`, `optimizer`, `lr` and `weight_decay` for the optimiser. `scale`, `mean`
            and `std` become the model's first steps.

    Raises:
        InputError: The data or an argument is at fault, or training diverged.
    """
    arch, features = options.get("arch") or "mlp", options.get("features")
    if Path(out).suffix.lower() != ".onnx":
        raise InputError(f"{argument('out')} must name an .onnx file, as in model.onnx, not {out}.")
    start, code = Path(out).with_suffix(".init.onnx"), zoo.parse(arch).file
    paths = [x for x in (train, test, code, features) if isinstance(x, str | os.PathLike) and x]
    check_outputs(out, start, inputs=paths)
    samples = [open_sample(train, options, name="the training data")]
    usual = usual_settings(arch, samples[0].n)
    usual["weight_decay"] = usual_decay(options.get("optimizer") or "")
    given: Any = {key: x for key, x in options.items() if key in RECIPE_KEYS and x is not None}
    given["features"] = None if features is None else os.fspath(features)
    recipe = TrainingRecipe(**usual | given, seed=seed, device=str(device))
    _check_settings(recipe, radius)
    notes: tuple[Note, ...] = ()
    if test is not None:
        label = samples[0].label
        samples.append(
            open_sample(test, options | {"label": label}, name="the test data", main=False)
        )
        notes = check_rows(samples[1], train=samples[0])
    settle()

    examples, backbone = as_examples(samples, options, recipe.features, recipe.device)
    for other in examples[1:]:
        other.digest()  # This reads every test row now, so that a bad one shows before training.
    first, settings = examples[0], asdict(recipe) | {"radius": radius}
    recipe = replace(recipe, features=None) if backbone else recipe
    model, steps = build(recipe, first.input_shape, len(first.classes)), first.preprocessing
    export = partial(
        to_onnx,
        model,
        first.input_shape,
        preprocessing=steps,
        classes=first.classes,
        columns=first.columns,
        fixed=int(recipe.features is not None),
        backbone=backbone.record if backbone else None,
        regularize=recipe.regularize,
    )
    initial = export()  # Exporting first shows any fault in the export before the long work.
    x, y = first.arrays()
    settle()
    with reraise(f"Cannot train {arch}") if code else nullcontext():
        scaled = radius and radius * abs(steps.scale) / min(steps.std)
        losses = train_model(model, x, y, len(first.classes), recipe, scaled)
    write_pair((start, initial), (out, export()))

    # What the new model answers is only reported. A refusal could not take back its files.
    with recomputing():
        predictor = open_predictor(out, samples)
        answers = [evaluate(predictor, sample) for sample in samples]
    notes += tuple(note for part in examples for note in part.notes)
    if not (recipe.normalize or recipe.orthogonal):
        notes += unscaled_bytes(first.sample, steps)
    return Training(
        genbound_version=__version__,
        model=str(out),
        init=str(start),
        label=samples[0].label and printable(samples[0].label),
        settings=settings,
        classes=first.classes,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        nonzero_parameters=sum(int(parameter.count_nonzero()) for parameter in model.parameters()),
        losses=tuple(losses),
        train=answers[0].counts,
        test=None if test is None else answers[1].counts,
        warnings=(*dict.fromkeys(notes), *_near_chance(answers[0], recipe)),
        assumed=assumed(),
    )


def as_examples(
    samples: Sequence[Sample], options: Options, features: str | None = None, device: str = "cpu"
) -> tuple[list[Examples], Backbone | None]:
    """The samples as new layers take them: after the backbone, if `features` names one."""
    steps = Preprocessing.declared(options)
    backbone = None
    if features and is_backbone(features):
        check_own_preprocessing(f"The backbone {features}", steps)
        backbone = open_backbone(features, samples[0], device)
        samples = [backbone.apply(sample) for sample in samples]
    first = bind(samples[0], classes=options.get("classes"), preprocessing=steps)
    return [first, *map(first.alike, samples[1:])], backbone


def _check_settings(recipe: TrainingRecipe, radius: float | None) -> None:
    """Refuse a setting that is too large or has no effect. A study's grid allows the latter."""
    for name, owner in _REGULARIZER_OF.items():
        if getattr(recipe, name) is not None and recipe.regularize != owner:
            needed = argument("regularize", owner)
            raise InputError(f"{argument(name)} has no effect without {needed}.")
    if recipe.strength is not None and recipe.regularize == "none":
        raise InputError(f"{argument('strength')} has no effect without {argument('regularize')}.")
    for name, largest in _LARGEST.items():
        if (getattr(recipe, name) or 0) > largest:
            raise InputError(f"{argument(name)} must be at most {largest:,}.")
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
