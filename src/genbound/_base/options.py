"""The options that say how to read data and open a model, declared once.

A function takes them as `**options: Unpack[Options]` and hands the dictionary down whole. Its
command takes them in the same way, and gets a flag for each.
"""

import functools
import inspect
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ParamSpec, TypedDict, TypeVar, get_args, get_type_hints

from genbound._base.errors import InputError, check_choice, reraise
from genbound._base.files import existing
from genbound._base.notes import asking

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Flag:
    """An option on the command line: its help, and the type that is read there."""

    help: str
    type: Any = str


Numbers = str | float | Sequence[float] | None


class DataOptions(TypedDict, total=False):
    """How to read data."""

    label: Annotated[str | None, Flag("The column of a table that holds the true labels.")]
    classes: Annotated[
        str | Sequence[Any] | None,
        Flag("The labels in the order of the model's outputs, as in cat,dog."),
    ]
    drop: Annotated[
        str | Sequence[str] | None,
        Flag("A column that the model must not get. Repeat it for several.", list[str]),
    ]
    sheet: Annotated[
        str | None,
        Flag("Which sheet of a workbook, or which array of an .npz or JSON file, to read."),
    ]
    encoding: Annotated[
        str | None, Flag("A text file's encoding if it is not UTF-8, as in cp1252 or utf-16.")
    ]
    layout: Annotated[
        str | None, Flag("How images are stored: nchw (channels first) or nhwc (channels last).")
    ]
    rotate: Annotated[
        str | None,
        Flag("Whether photographs are turned as their rotation tag says: exif or none."),
    ]
    scale: Annotated[
        float | None, Flag("The model gets (x·scale − mean)/std in place of x.", float)
    ]
    mean: Annotated[Numbers, Flag("See --scale. One number, or one for each channel or column.")]
    std: Annotated[Numbers, Flag("See --scale. One number, or one for each channel or column.")]
    assume: Annotated[
        str | Sequence[str] | None,
        Flag("Go on despite the refusal with this code. The result says that you did.", list[str]),
    ]


class ModelOptions(TypedDict, total=False):
    """How to open a model and read its answers."""

    arch: Annotated[
        Any,
        Flag(
            "The architecture: linear, mlp, mlp:600,600, cnn, photonet, orthogonal, orthogonal-cnn "
            "or file.py:factory."
        ),
    ]
    features: Annotated[
        str | None,
        Flag("Fixed features in front of the layers, or a backbone: hf:NAME or a folder."),
    ]
    no_bias: Annotated[bool, Flag("The layers have no biases.", bool)]
    weights: Annotated[
        str | None, Flag("Which weights to use, if a checkpoint has several, as in model_ema.")
    ]
    trust: Annotated[bool, Flag("Load a file that can run code, such as a pickle.", bool)]
    input_shape: Annotated[
        str | Sequence[int] | None, Flag("The shape of one example, as in 3,32,32.")
    ]
    output: Annotated[
        str | int | None, Flag("Which output holds the answers, if the model has several.")
    ]
    threshold: Annotated[float | None, Flag("A score above this means the positive class.", float)]
    positive: Annotated[Any, Flag("The class that a high score stands for.")]


class Options(DataOptions, ModelOptions, total=False):
    """How to read data, and how to open the model that it is for."""


class TrainingOptions(Options, total=False):
    """How `train` trains, beside how it reads data and builds the model."""

    regularize: Annotated[
        str | None, Flag("none (the default), l1, l2, spectral, projection or bound.")
    ]
    strength: Annotated[
        float | None,
        Flag("The penalty's weight. For projection, the logits are divided by it.", float),
    ]
    penalty: Annotated[str | None, Flag("For spectral: sum, log-lipschitz or log-complexity.")]
    limit: Annotated[
        float | None, Flag("For projection: the largest norm of a layer, by default 1.", float)
    ]
    bound: Annotated[
        str | None,
        Flag(
            "For bound: pac-bayes-sharpness, frobenius, pac-bayes-margin or covering. By default, "
            "frobenius for two classes. With more classes, pac-bayes-sharpness if there is at "
            "most one hidden layer and no --strength, and otherwise covering."
        ),
    ]
    normalize: Annotated[bool, Flag("Centre each example, and scale it to norm 1.", bool)]
    epochs: Annotated[
        int | None, Flag("Passes over the data: 10, or 20 for an orthogonal network.", int)
    ]
    batch_size: Annotated[
        int | None, Flag("Examples in a step: 128, or up to 500 for an orthogonal network.", int)
    ]
    optimizer: Annotated[
        str | None, Flag("adam (the default), adamw, sgd, or muon (for orthogonal networks).")
    ]
    lr: Annotated[
        float | None,
        Flag("The largest learning rate: 0.001, or 0.01 for an orthogonal network.", float),
    ]
    weight_decay: Annotated[
        float | None, Flag("By default 0.01 for adamw, and otherwise 0.", float)
    ]


def listed(given: Any) -> list[Any]:
    """An argument that may be left out, be one item, or be a list of items."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def load_function(source: str) -> Callable[..., Any]:
    """The function or class that `file.py:name` names. The file is run."""
    file, _, name = source.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"Name your function as file.py:function, not {source!r}.")
    with reraise(f"Cannot run {file}"):
        names = runpy.run_path(str(existing(file)))
    functions: dict[str, Callable[..., Any]] = {
        key: value for key, value in names.items() if callable(value)
    }
    return functions[check_choice(f"function in {file}:", name, functions)]


def expanded(function: Callable[..., Any], without: Sequence[str] = ()) -> inspect.Signature:
    """The function's signature, with a keyword for each option in its `**options`."""
    signature = inspect.signature(function)
    parameters = dict(signature.parameters)
    if (rest := parameters.pop("options", None)) is not None:
        hints = get_type_hints(get_args(rest.annotation)[0], include_extras=True)
        for name, hint in hints.items():
            if name not in (*parameters, *without):
                default = False if get_args(hint)[1].type is bool else None
                parameters[name] = inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint
                )
    return signature.replace(parameters=list(parameters.values()))


def entry_point(*, without: Sequence[str] = ()) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Mark a public function. It takes its options but those in `without`, and asks its questions.

    Python checks no keyword that goes into `**options`, so a misspelt one is refused here.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = expanded(function, without)

        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            for name in keywords:
                check_choice("keyword", name, signature.parameters)
            assume: Any = keywords.get("assume")
            with asking(assume):
                return function(*arguments, **keywords)

        vars(call)["__signature__"] = signature
        return call

    return decorate
