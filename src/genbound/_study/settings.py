"""A study file: what it may hold, and where the files that it names are."""

import math
import os
import re
import tomllib
import typing
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model, model_validator

from genbound._base.errors import InputError, check_choice, reraise
from genbound._base.files import existing, file_sha256
from genbound._models.torch.backbones import HUB, is_backbone
from genbound._models.torch.zoo import MOST_LAYERS, MOST_WIDTH
from genbound._study.measures import MEASURES
from genbound._study.quantities import FlatnessSettings
from genbound._train.train import RECIPE_KEYS, TrainingRecipe

MOST_BYTES, MOST_RUNS = 2**20, 100_000
# The parser needs memory quadratic in the length of a dotted key.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")


class FileSection(BaseModel):
    """A table of the file. Its keys may differ in letter case, spaces and hyphens."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        tidy: dict[str, Any] = {}
        for spelt, value in table.items():
            key = re.sub(r"[\s_-]+", "_", spelt.strip().casefold())
            check_choice("key", key, cls.model_fields)
            if key in tidy:
                raise InputError(f"{key!r} is given twice. Keep one.")
            takes_list = typing.get_origin(cls.model_fields[key].annotation) is list
            tidy[key] = [value] if takes_list and not isinstance(value, list) else value
        return tidy


def locate(folder: Path, name: str) -> Path:
    """A path that a study file in `folder` names. It may hold `~` and `$VARIABLE`."""
    expanded = os.path.expandvars(name.strip())
    if expanded.startswith("$"):
        raise InputError(f"The path {name} begins with an environment variable that is not set.")
    return (folder / os.path.expanduser(expanded)).absolute()  # noqa: PTH111 - never raises


def locate_backbone(folder: Path, features: str | None) -> str | None:
    """The backbone that `features` names in a study file in `folder`, if it names one."""
    if features is None or features.startswith(HUB):
        return features
    return str(locate(folder, features)) if is_backbone(features, folder) else None


def locate_code(folder: Path, name: str) -> str:
    """`file.py:function` with the file's whole path. Any other name stands for itself."""
    file, _, function = name.rpartition(":")
    return f"{locate(folder, file)}:{function}" if file.endswith(".py") else name


def code_digest(name: str) -> str:
    """`file.py:function` with the file's digest in place of its path, for the identity of runs."""
    file, _, function = name.rpartition(":")
    return f"{file_sha256(existing(file))}:{function}" if file.endswith(".py") else name


# The context of validation is the study file's folder.
Located = Annotated[str, AfterValidator(lambda name, info: str(locate(info.context, name)))]
Code = Annotated[str, AfterValidator(lambda name, info: locate_code(info.context, name))]


class DataSection(FileSection):
    """[data]: the keys are the flags of `analyze`, and are checked where those are."""

    train: Located
    test: Located
    label: str | None = None
    classes: Any = None
    layout: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    rotate: str | None = None
    drop: list[str] = []
    scale: Any = None
    mean: Any = None
    std: Any = None


def _axis(kind: Any, default: object = None, **limits: Any) -> Any:
    return list[Annotated[kind, Field(**limits)]], Field(default=[default], min_length=1)


_CHOICES = ("optimizer", "schedule", "regularize", "penalty", "bound")
_ANY_CASE = AfterValidator(lambda choice: choice.strip().casefold())
_AXES: dict[str, Any] = {
    "arch": _axis(str, TrainingRecipe.arch),
    "width": _axis(int, ge=1, le=MOST_WIDTH),
    "depth": _axis(int, ge=1, le=MOST_LAYERS),
    "samples": _axis(int, ge=2),
    "label_noise": _axis(float, 0.0, ge=0, le=1),
    **{
        key: _axis(
            Annotated[kind, _ANY_CASE] if key in _CHOICES else kind, getattr(TrainingRecipe, key)
        )
        for key, kind in RECIPE_KEYS.items()
        if key not in ("arch", "seed")
    },
    "weight_decay": _axis(float),  # Left out, it is the usual one for each optimiser.
    "stop_loss": _axis(float, gt=0),
    "seed": _axis(int, ge=0, le=2**63 - 1),
}
Grid = create_model("Grid", __base__=FileSection, **_AXES)
"""[grid]: a list of values for each setting, among them every setting of `TrainingRecipe`."""


class Checkpoints(FileSection):
    """[checkpoints]: trained models that stand in for a grid."""

    folder: Located
    init: Located | None = None
    arch: Code | None = None
    features: str | None = None
    no_bias: bool = False
    weights: str | None = None
    output: str | None = None
    threshold: float | None = None


class MeasuresSection(FileSection):
    """[measures]: the flags of `measures`, the user's theorems, and whether to divide by n."""

    only: list[str] = list(MEASURES)
    extra: list[Code] = []
    theorems: list[Code] = []
    radius: float = FlatnessSettings.radius
    examples: int = FlatnessSettings.examples
    draws: int = FlatnessSettings.draws
    over_n: bool = False


class StudyFile(FileSection):
    data: DataSection
    grid: list[Grid] = []  # type: ignore[valid-type]
    checkpoints: Checkpoints | None = None
    measures: MeasuresSection = MeasuresSection()

    @model_validator(mode="after")
    def _check_runs(self) -> Self:
        if bool(self.grid) == bool(self.checkpoints):
            raise InputError("A study has either a [grid] to train or [checkpoints] to read.")
        count = sum(math.prod(len(set(x)) for x in vars(grid).values()) for grid in self.grid)
        if count > MOST_RUNS:
            raise InputError(f"The grid has {count:,} runs; the limit is {MOST_RUNS:,}. Split it.")
        return self


def read_study_file(path: Path) -> StudyFile:
    """Parse the file and check it. All faults are told at once."""
    with reraise(f"Cannot read {path}"), path.open("rb") as stream:
        content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a study file.")
    with reraise(f"{path} is not UTF-8 text; save it as that"):
        text = content.decode("utf-8-sig")
    try:
        if _LONG_KEY.search(text):
            raise RecursionError
        return StudyFile.model_validate(tomllib.loads(text), context=path.parent)
    except RecursionError:
        raise InputError(
            f"{path} is nested too deeply. A study has at most a list under a key of a [section]."
        ) from None
    except pydantic.ValidationError as error:
        faults = dict.fromkeys(_fault(fault) for fault in error.errors()[:10])
        raise InputError("\n".join(f"{path}: {fault}" for fault in faults)) from None
    except ValueError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, single ones around "
            "backslashes; numbers have decimal points; spaces are plain ones, and a key that holds "
            "one needs quotes."
        ) from None


def _fault(error: Any) -> str:
    section, key, *_ = [*(part for part in error["loc"] if isinstance(part, str)), "", ""]
    place = f"[{section}] {key}".strip()
    if error["type"] == "value_error":
        cause = error["ctx"]["error"]
        return f"in {place}: {cause}" if section else str(cause)
    if error["type"] == "missing":
        return f"{place} is missing."
    if error["type"] == "too_short":
        return f"{place} is an empty list. Give it a value, or leave it out."
    if error["type"] == "model_type":
        return f"{section} must be a section, headed [{section}]."
    wanted = error["msg"].removeprefix("Input should be ")
    wanted = wanted.replace("a valid boolean", "true or false")
    return f"{place} must be {wanted}, not {error['input']!r:.80}."
