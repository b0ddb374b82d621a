"""`UserModel`: how a kind of model is called, and how what it returns becomes one array."""

import copy
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from genbound._base.errors import InputError, argument, check_count, summary, trying
from genbound._base.notes import Note, doubt
from genbound._base.text import listing
from genbound._data.examples import Preprocessing, Shape
from genbound._data.labels import Array
from genbound._data.rows import Rows, Sample, count, each, is_numeric, is_table, parts, take

T = TypeVar("T")
Reads = Literal["images", "text"]
MARK = "genbound.backbone"
"""The key of a record in the metadata of an ONNX file that takes the backbone's features."""

Path = tuple[Any, ...]
"""The keys that lead to one of several outputs."""
Convert = Callable[[Rows], Any]
"""From rows to a model's argument. It makes a copy, which the model is free to change."""

SINGLE_EPSILON = float(np.finfo(np.float32).eps)
_MOST_INPUT = 2**26


@dataclass(frozen=True, kw_only=True)
class BackboneRecord:
    """All that is needed to find a backbone again, and to know that it is the same."""

    name: str
    """`hf:NAME`, or a folder."""
    revision: str | None
    """Its commit on the hub. A folder has none."""
    sha256: str
    """Of its weights, configuration and preprocessing."""
    reads: Reads
    column: str | None = None
    """The column of a table that holds the text."""

    @property
    def description(self) -> str:
        """The backbone in a few words."""
        revision = f"revision {self.revision[:12]}, " if self.revision else ""
        return f"{self.name} ({revision}SHA-256 {self.sha256[:12]})"

    @property
    def assumption(self) -> Note:
        """What a bound takes on trust when it does not pay for the backbone's weights."""
        return Note(
            "pretrained-backbone",
            f"The pretraining of {self.name} did not see these rows, or anything made from them.",
        )


STORE_IN_USE = ContextVar("feature_store_in_use", default=True)


@contextmanager
def without_store() -> Iterator[None]:
    """Inside the block, a backbone computes each sample that it is given afresh, and keeps none."""
    token = STORE_IN_USE.set(False)
    try:
        yield
    finally:
        STORE_IN_USE.reset(token)


class Known(NamedTuple):
    """The values of a categorical column that a model was fitted on."""

    values: Any
    typed: bool = False
    """Whether the model needs the column to have pandas's type for categories."""
    direct: bool = True
    """Whether it looks up the column as it is, with no earlier step that may change it."""


class UserModel:
    """A model before any row has been through it. Each kind sets what it knows."""

    classes: tuple[Any, ...] | None = None
    """Its own labels, in output order."""
    numbers_its_classes = False
    """Whether data may give a class by its position in `classes`, as well as by its name."""
    answers_labels = False
    """Whether it is known to answer with labels, even where they are floats."""
    answers_positions = False
    """Whether the whole numbers that it answers are positions among its outputs."""
    one_output: Literal["logit", "no logit", "unknown"] = "unknown"
    """What its training shows a single output to be."""
    picks_output = False
    """Whether it was opened with one of its outputs chosen, and returns only that one."""
    turns_photographs = False
    """Whether its library turns a photograph as the rotation tag says."""
    columns: tuple[str, ...] | None = None
    input_shape: Shape | None = None
    """That of one example, if the model records it."""
    like_function = False
    """Whether nothing says what it takes, so that it is offered the rows in several forms."""
    preprocesses = False
    """Whether it applies declared preprocessing itself, and so takes data as stored."""
    backbone: BackboneRecord | None = None
    """The pretrained backbone whose features it takes."""
    is_regressor = False
    candidates = 1
    """How many settings a search on the training data chose it from."""
    assumptions: tuple[Note, ...] = ()
    whole_chunks = False
    """Whether a call costs it much and a row little, so that batches should be large."""
    convolves_on_cpu = False
    """Whether each pixel becomes many numbers, so that only a small batch stays in the cache."""

    def __init__(self, source: Any, name: str) -> None:
        self.source, self.name = source, name

    def takes_array(self, table: Rows) -> bool:
        """Whether it gets this table as an array of numbers, and not as it is."""
        return False

    def categories(self, table: Rows) -> dict[int, Known]:
        """Those of the table's columns, by position, as far as it records them."""
        return {}

    def convert(self, rows: Rows) -> Any:
        """What its library would call it with for these rows, in a copy."""
        return copied(rows)

    def conversions(self, rows: Rows) -> Iterable[Convert]:
        """The ways to make its argument. A function gets the first that it accepts."""
        yield copied if self.like_function else self.convert
        if not self.like_function:
            return
        if not any(map(is_numeric, parts(rows))):
            if is_text(rows) or getattr(rows, "ndim", 0) == 1:
                yield sentences
            return
        # Code that wants tensors has imported torch by now, in the first call at the latest.
        if uses_torch := "torch" in sys.modules:
            yield _tensors
        if is_numeric(rows) and rows.dtype != np.float32:
            if uses_torch:
                yield lambda x: _tensors(x.astype(np.float32))
            yield lambda x: x.astype(np.float32 if x.dtype.kind == "f" else np.float64)

    def call(self, argument: Any, /) -> Any:
        """What its user's call returns."""
        raise NotImplementedError

    def class_scores(self, argument: Any) -> Any:
        """If it answers with labels: its probabilities, or else its other scores, or `None`."""
        return None

    def scores(self, argument: Any) -> Any:
        """The scores behind its answers, which its graph is checked against."""
        return self.call(argument)

    def running(self) -> AbstractContextManager[object]:
        """A block in which it can be called, and after which it is as it was."""
        return nullcontext()

    def class_count(self, argument: Any) -> int | None:
        """How many classes it has, if it answers with labels."""
        return None if self.classes is None else len(self.classes)

    def proven_threshold(self, argument: Any, output: Path) -> float | None:
        """0 if its one output provably is a logit, and ½ if it is a probability."""
        return None

    def epsilon(self, rows: Rows) -> float:
        """The relative rounding error of its arithmetic on such rows."""
        return SINGLE_EPSILON


def library(model: Any) -> set[str]:
    """The libraries that define a model's class and its bases."""
    return {cls.__module__.partition(".")[0] for cls in type(model).__mro__}


def copied(rows: Rows) -> Rows:
    """The rows, in a copy that a model may write on."""
    return each(lambda part: part.copy() if hasattr(part, "copy") else copy.copy(part), rows)


def _tensors(rows: Rows) -> Any:
    return each(lambda x: sys.modules["torch"].from_numpy(x) if is_numeric(x) else x, copied(rows))


def is_text(rows: Rows) -> bool:
    """Whether the rows are a table whose only column holds text."""
    return is_table(rows) and rows.shape[1] == 1 and rows.dtypes.iloc[0].kind in "OUT"


def sentences(rows: Rows) -> list[Any]:
    """A lone column as a list."""
    return list((rows.iloc[:, 0] if is_table(rows) else rows).tolist())


def with_rows(sample: Sample, read: Callable[[], Any], shape: Shape, columns: Any = None) -> Sample:
    """The sample with other rows in place of its own. Each of their columns is a feature."""
    return replace(sample, read=read, shape=shape, columns=columns, row_numbers=(), aside=())


def in_pieces_of(size: int, rows: Rows) -> list[Rows]:
    """For a model with a fixed batch size: pieces of that size, the last row filling the last."""
    n = count(rows)
    whole = n - n % size
    pieces = [take(rows, slice(at, at + size)) for at in range(0, whole, size)]
    filled = np.minimum(np.arange(whole, whole + size), n - 1)
    return [*pieces, take(rows, filled)] if whole < n else pieces


_RANDOM_STATE = threading.RLock()


@contextmanager
def seeded(seed: int, device: object = "cpu", *, exclusive: bool = True) -> Iterator[None]:
    """Seed torch's generators inside the block, if torch is loaded, and put them back after it.

    Initialisers and dropout take no generator, so threads take turns at the global one, unless
    `exclusive` is false.
    """
    seed = check_count("seed", seed, 0, 2**64 - 1)
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    on_gpu = str(device).startswith("cuda") or torch.cuda.is_initialized()
    gpus = range(torch.cuda.device_count() if on_gpu else 0)
    lock = _RANDOM_STATE if exclusive else nullcontext()
    with lock, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def as_answers(output: Any, rows: int) -> Array:
    """A vector of labels or numbers, or a matrix of two or more scores. Else `ValueError`."""
    if hasattr(output, "detach"):
        output = output.detach().cpu()
        small = output.is_floating_point() and output.itemsize < 4
        output = (output.float() if small else output).numpy()
    elif isinstance(output, list):
        output = list(map(_top_label, output))
        if any(x is None or isinstance(x, str) for x in output):
            output = np.array(output, object)  # A 1 beside an "abstain" must not become text.
    answers = np.asarray(output)
    if answers.dtype.kind not in "biufUSOT" or (answers.dtype.kind == "O" and not answers.ndim):
        raise ValueError(f"it returned a {type(output).__name__}, not scores or labels")
    if rows > 1 and answers.shape[:1] != (rows,):
        raise ValueError(f"it returned shape {answers.shape} for {rows} examples")
    if sum(size > 1 for size in answers.shape[rows > 1 :]) > 1 or not answers.size:
        raise ValueError(f"it returned shape {answers.shape}, not a score for each class")
    if answers.size == rows:
        return answers.reshape(rows)
    if answers.dtype.kind not in "biuf":
        raise ValueError(f"it returned shape {answers.shape} of text, not one label a row")
    return answers.reshape(rows, -1)


def _top_label(answer: Any) -> Any:
    """The best label in what a `transformers` pipeline gives for a row. Other answers stay."""
    if isinstance(answer, list) and answer and isinstance(answer[0], dict) and "label" in answer[0]:
        answer = max(answer, key=lambda entry: entry["score"])
    return answer.get("label", answer) if isinstance(answer, dict) else answer


def select(output: Any, path: Path) -> Any:
    """One of several outputs."""
    for key in path:
        output = output[key]
    return output


def find_output(
    output: Any, rows: int, wanted: str | int | None = None, classes: int | None = None
) -> Path:
    """Which output holds the answers: the one `wanted`, `logits`, or the only one that could.

    If the user assumes it, it is the first with a score for each of the data's `classes`.
    """
    usable, errors = {}, []
    for path, part in _leaves(output, (), rows):
        try:
            usable[path] = as_answers(part, rows)
        except ValueError as error:
            errors.append(error)
    if not usable:
        raise errors[0] if errors else ValueError("it returned no scores or labels")
    fields = getattr(output, "_fields", None)
    names = {".".join(map(str, path)): path for path in usable}
    if fields:
        names |= {".".join(map(str, (fields[path[0]], *path[1:]))): path for path in usable}
    if wanted is not None:
        if str(wanted) not in names:
            has = "one output" if () in usable else f"the outputs {listing(names)}"
            raise InputError(f"The model has {has}, so {argument('output', wanted)} does not fit.")
        return names[str(wanted)]
    logits = [path for name, path in names.items() if name.rpartition(".")[2] == "logits"]
    if len(logits) == 1 or len(usable) == 1:
        return (logits or list(usable))[0]
    fitting = [path for path, x in usable.items() if max(2, x.size // rows) == classes]
    path = (logits or fitting or list(usable))[0]
    first = ".".join(map(str, path))
    doubt(
        "several-outputs",
        f"The model has the outputs {listing(names)}, and {first!r} may not be the one you use.",
        f"Choose one, as in {argument('output', first)}.",
    )
    return path


def _leaves(output: Any, path: Path, rows: int) -> Iterator[tuple[Path, Any]]:
    if isinstance(output, Mapping):
        keys = list(output)
    elif isinstance(output, tuple) or (isinstance(output, list) and _holds_batches(output, rows)):
        keys = list(range(len(output)))
    else:
        yield path, output
        return
    for key in keys:
        if output[key] is not None:
            yield from _leaves(output[key], (*path, key), rows)


def _holds_batches(items: list[Any], rows: int) -> bool:
    """Whether a list holds several outputs, and not one answer for each row."""
    matrices = all(len(getattr(item, "shape", ())) > 1 and len(item) == rows for item in items)
    return bool(items) and hasattr(items[0], "shape") and (len(items) != rows or matrices)


def parse_shape(shape: str | Sequence[int] | None) -> list[Shape]:
    """The shape of one example, from "3,32,32" or a sequence, in a list that may be empty."""
    if shape is None:
        return []
    parts = shape.split(",") if isinstance(shape, str) else np.ravel(shape).tolist()
    texts = [str(part).strip() for part in parts]
    if not texts or not all(text.isdecimal() and int(text) for text in texts):
        raise InputError(
            f"{argument('input_shape')} takes positive whole numbers, as in 3,32,32, not {shape!r}."
        )
    if math.prod(map(int, texts)) > _MOST_INPUT:
        raise InputError(f"The input shape {shape} is past the limit of {_MOST_INPUT:,} values.")
    return [tuple(map(int, texts))]


def check_shape(name: str, recorded: Shape, given: str | Sequence[int] | None) -> None:
    """Refuse an input shape that contradicts the one a model records."""
    for shape in parse_shape(given):
        if math.prod(shape) != math.prod(recorded):
            raise InputError(f"{name} takes examples of shape {recorded}, not {shape}.")


def fitting_shape(
    name: str, shapes: Sequence[Shape], attempt: Callable[[Shape], T], *fatal: type[Exception]
) -> T:
    """`attempt` of the first of `shapes` that fits a model. No shape would mend a `fatal` error."""
    if not shapes:
        raise InputError(
            f"{name} does not record the shape of its input. Give that of one example, as in "
            f"{argument('input_shape', '3,32,32')}."
        )
    errors: list[Exception] = []
    for shape in shapes:
        with trying(errors):
            return attempt(shape)
        if isinstance(errors[-1], fatal):
            raise errors[-1]
    raise InputError(
        f"{name} does not run on examples of shape {shapes[0]}: {summary(errors[0])}. Check that "
        f"the data is this model's, or give {argument('input_shape')} or {argument('layout')}."
    ) from errors[0]


def check_own_preprocessing(name: str, declared: Preprocessing | None) -> None:
    """Refuse a scale, mean or std for a model or backbone that takes the data as it is stored."""
    if declared is not None and not declared.is_identity:
        flags = ", ".join(map(argument, ("scale", "mean", "std")))
        raise InputError(f"{name} does its own preprocessing. Leave out {flags}.")


def possible_shapes(sample: Sample) -> list[Shape]:
    """What a model that records no input shape may take for this data, the likeliest first."""
    stored, natural, size = sample.shape or (1,), sample.natural_shape, math.prod(sample.shape)
    shapes = [natural, stored] if sample.layout else [stored, natural]
    shapes += [(size,), (1, *stored)]
    if len(stored) == 1 and math.isqrt(size) ** 2 == size:
        shapes.append((1, math.isqrt(size), math.isqrt(size)))
    return list(dict.fromkeys(shapes))
