"""Running a certificate's predictor from its files, and counting its errors."""

import math
import os
import pickle
import re
import tempfile
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from genbound._base.errors import InputError, argument, check_count, reraise
from genbound._base.files import write_file
from genbound._base.options import Options
from genbound._base.progress import track
from genbound._base.text import listing, tidy
from genbound._certify import names
from genbound._certify.encoding import RowEncoder, stored_stage
from genbound._certify.names import ForgedError, IncompleteError
from genbound._certify.recipe import ANSWER_OPTIONS, CertificateRecipe
from genbound._certify.split import stream
from genbound._data.arrays import is_frame, read_pair
from genbound._data.examples import model_inputs
from genbound._data.labels import Array, label_text, positions
from genbound._data.rows import Rows, Sample, is_table
from genbound._data.sample import open_sample
from genbound._data.shaping import find_columns
from genbound._models.evaluation import evaluate
from genbound._models.feature_store import without_store
from genbound._models.kinds.onnx_model import OnnxModel
from genbound._models.model import Convert, UserModel, possible_shapes
from genbound._models.opening import open_model
from genbound._models.predictor import Predictor, open_predictor

if TYPE_CHECKING:
    from genbound._certify.certificate import Certificate

_BATCH_VALUES = 2**17
_COMPARED_ROWS = 256
_Weights = list[tuple[onnx.TensorProto, onnx.TensorProto]]


class StoredGraph(UserModel):
    """An ONNX file of a certificate, ready to run."""

    def __init__(self, name: str, content: bytes) -> None:
        super().__init__(content, name)
        # Alone in an empty folder, it can reach no side file.
        with tempfile.TemporaryDirectory() as folder:
            write_file(Path(folder, name), content)
            self.model = OnnxModel(Path(folder, name))
        self.classes, self.input_shape = self.model.classes, self.model.input_shape
        self.named_columns = self.model.columns
        self.named_backbone = self.model.backbone
        """Its rows are that backbone's features already, so `backbone` stays unset."""
        if self.model.label_name or len(self.model.inputs) > 1 or self.input_shape is None:
            raise ForgedError(f"{name} does not give scores for one input of a fixed shape.")
        self.inputs = math.prod(self.input_shape)

    def conversions(self, rows: Rows) -> Sequence[Convert]:
        return [np.asarray]

    def call(self, argument: NDArray[np.float32]) -> NDArray[np.float32]:
        """A score for each class. One output f stands for (0, f), and no answer for a tie."""
        scores = self.model.scores(self.model.feeds(0, argument)).reshape(len(argument), -1)
        scores = np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores
        return np.where(np.isfinite(scores).all(1, keepdims=True), scores, 0)

    def scores(self, argument: NDArray[np.float32]) -> NDArray[np.float32]:
        """`call` on any number of rows."""
        pieces = np.array_split(argument, min(len(argument), 1 + argument.size // _BATCH_VALUES))
        with reraise(f"{self.name} does not run"):
            return np.concatenate([self.call(rows) for rows in track(pieces, "Evaluating")])


def compare_graphs(
    name: str, stored: bytes, rebuilt: bytes, x: NDArray[np.float32]
) -> Literal["same", "rounded", "respelt"]:
    """How a stored file stands to the one rebuilt here. `ForgedError` if it is another predictor.

    Names, the order of nodes and attributes left at their defaults make no difference. Another
    processor may have rounded the weights otherwise. If the operations differ, the file is
    `respelt` at best: all that is known is that it answers alike on some of the rows `x`.
    """
    if stored == rebuilt:
        return "same"
    with reraise(f"{name} is not a valid ONNX model"):
        graphs = [_Wiring(onnx.load_model_from_string(content)) for content in (stored, rebuilt)]
    if graphs[0].marks != graphs[1].marks:
        raise ForgedError(f"{name} names other classes, columns or preprocessing than it should.")
    weights = _paired_weights(*graphs)
    equal = [_is_equal(name, *pair) for pair in weights or ()]
    _check_answers(name, stored, rebuilt, x)
    return "respelt" if weights is None else "same" if all(equal) else "rounded"


class _Wiring:
    """A graph as what makes each of its values."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = self.graph = model.graph
        self.marks = sorted(
            (x.key, x.value) for x in model.metadata_props if x.key.startswith("genbound.")
        )
        self.opsets = {x.domain: x.version for x in model.opset_import}
        self.constants = {x.name: x for x in graph.initializer}
        self.makers = {x: (node, i) for node in graph.node for i, x in enumerate(node.output) if x}
        for node in graph.node:
            if node.op_type == "Constant" and not node.domain and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t
        made = [x.name for x in (*graph.input, *graph.initializer)]
        made += [x for node in graph.node for x in node.output if x]
        # Anything else could give a name or an operation a second meaning.
        self.is_plain = (
            len(made) == len(set(made))
            and len(self.opsets) == len(model.opset_import)
            and len(graph.input) == len(graph.output) == 1
            and not (model.functions or graph.sparse_initializer)
        )

    def operation(self, value: str) -> tuple[object, ...] | None:
        """What the node that makes `value` computes, or `None` if that cannot be told."""
        node, output = self.makers[value]
        version = self.opsets.get(node.domain, 0)
        if not onnx.defs.has(node.op_type, version, node.domain):
            return None
        schema = onnx.defs.get_schema(node.op_type, version, node.domain)
        attributes = {key: x.default_value for key, x in schema.attributes.items()}
        attributes |= {x.name: x for x in node.attribute}
        if any(x.HasField("g") for x in attributes.values()):  # A body reads values by name.
            return None
        values = {k: onnx.helper.get_attribute_value(x) for k, x in attributes.items() if x.type}
        outputs = len(_without_trailing_blanks(node.output))
        return node.domain, node.op_type, schema.since_version, output, outputs, values


def _without_trailing_blanks(values: Any) -> list[str]:
    kept = list(values)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _paired_weights(a: _Wiring, b: _Wiring) -> _Weights | None:
    """The constants that stand in the same places, if both graphs do the same operations."""
    if not (a.is_plain and b.is_plain):
        return None
    inputs = a.graph.input[0], b.graph.input[0]
    kinds = [x.type.tensor_type for x in inputs]
    shapes = [(kind.elem_type, [size.dim_value for size in kind.shape.dim]) for kind in kinds]
    if shapes[0] != shapes[1]:
        return None
    weights: _Weights = []
    seen = {("", ""), (inputs[0].name, inputs[1].name)}
    waiting = [(a.graph.output[0].name, b.graph.output[0].name)]
    while waiting:
        if (pair := waiting.pop()) in seen:
            continue
        seen.add(pair)
        left, right = pair
        if left in a.constants and right in b.constants:
            weights.append((a.constants[left], b.constants[right]))
            if not _can_be_rounded_alike(*weights[-1]):
                return None
        elif left in a.makers and right in b.makers:
            sources = [
                _without_trailing_blanks(x[0].input) for x in (a.makers[left], b.makers[right])
            ]
            operation = a.operation(left)
            if not operation or operation != b.operation(right) or len({*map(len, sources)}) > 1:
                return None
            waiting += zip(*sources, strict=True)
        else:
            return None
    return weights


def _can_be_rounded_alike(stated: onnx.TensorProto, rebuilt: onnx.TensorProto) -> bool:
    """Whole numbers, such as a shape or an axis, are part of the operation and must be equal."""
    if (stated.data_type, stated.dims) != (rebuilt.data_type, rebuilt.dims):
        return False
    own = onnx.numpy_helper.to_array(rebuilt)
    return own.dtype.kind == "f" or np.array_equal(_values(stated), own)


def _values(tensor: onnx.TensorProto) -> NDArray[Any]:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ForgedError(f"The weight {tensor.name} is in a side file, which no certificate has.")
    with reraise(f"The weight {tensor.name} is damaged"):
        return onnx.numpy_helper.to_array(tensor)


def _is_equal(name: str, stated: onnx.TensorProto, rebuilt: onnx.TensorProto) -> bool:
    """Whether two weights are equal. `ForgedError` if they differ by more than rounding."""
    a, b = _values(stated), _values(rebuilt)
    if np.array_equal(a, b):
        return True
    sizes = np.abs(b[np.isfinite(b)]).astype(np.float64)
    # The lesser of two middle values, so that one huge entry excuses nothing in the others.
    usual = np.quantile(sizes, 0.5, method="lower") if sizes.size else 0
    if not np.allclose(a.astype(np.float64), b, rtol=1e-4, atol=1e-3 * usual):
        raise ForgedError(
            f"{name} is not the certified predictor: its weight {stated.name} differs."
        )
    return False


def _check_answers(name: str, stored: bytes, rebuilt: bytes, x: NDArray[np.float32]) -> None:
    graphs, rng = [StoredGraph(name, own) for own in (stored, rebuilt)], stream(0, "verify", stored)
    for row in x[rng.permutation(len(x))[:_COMPARED_ROWS]]:
        if weights := graphs[1].inputs - row.size:  # A sampler takes its noise after the row.
            row = np.concatenate([row.ravel(), rng.standard_normal(weights, np.float32)])
        a, b = (graph.scores(row[None]) for graph in graphs)
        if a.shape != b.shape or not np.allclose(a, b, rtol=0, atol=2e-3 * np.abs(b).max()):
            raise ForgedError(f"{name} is not the certified predictor: it answers differently.")


def pickled(estimator: Any) -> bytes:
    """Its file. Functions and classes that cannot be imported by name are stored whole."""
    import cloudpickle

    with reraise(f"Cannot store the fitted {type(estimator).__name__}"):
        return bytes(cloudpickle.dumps(estimator))


def unpickled(name: str, content: bytes, trust: bool) -> Any:
    """The estimator in a file, if the user trusts that file."""
    if not trust:
        raise IncompleteError(
            f"The predictor is an estimator in {name}, a pickle, which can run any code "
            f"when it is loaded. If you trust whoever made it, pass {argument('trust', True)}."
        )
    try:
        with reraise(f"Cannot load {name}, which needs the packages that wrote it"):
            return pickle.loads(content)
    except ValueError as error:
        raise IncompleteError(str(error)) from error


def as_sample(x: Rows, y: NDArray[np.int64], recipe: CertificateRecipe) -> Sample:
    """Some of a job's rows, with their labels."""
    sample = read_pair(x, np.array(recipe.classes)[y], "the rows that test it")
    return replace(sample, layout=recipe.layout) if recipe.arch in names.USERS_MODELS else sample


def users_predictor(
    model: Any, sample: Sample, recipe: CertificateRecipe, options: Options | None = None
) -> Predictor:
    """The user's own model, ready for the sample. `options` are for opening a model's file."""
    options = {**(options or {}), **recipe.stored_options(*ANSWER_OPTIONS)}
    opened = open_model(model, options, possible_shapes(sample))
    named = {label_text(label) for label in opened.classes or ()}
    if opened.answers_labels:
        opened.classes = None  # The rows that it learned from may lack a class.
    elif named == set(recipe.classes):  # Its scores are in its own order.
        return open_predictor(opened, [sample], {**options, "classes": None})
    return open_predictor(opened, [sample], {**options, "classes": recipe.classes})


def graph_predictor(content: bytes, sample: Sample, recipe: CertificateRecipe) -> Predictor:
    """The deterministic predictor in a certificate's ONNX file."""
    graph = StoredGraph(names.MODEL, content)
    named = graph.classes, graph.input_shape, graph.named_columns
    if named != (recipe.classes, recipe.input_shape, recipe.columns):
        raise ForgedError(f"{names.MODEL} names other classes or inputs than the certificate.")
    if graph.named_backbone != recipe.backbone:
        raise ForgedError(f"{names.MODEL} names another backbone than the certificate.")
    return open_predictor(graph if recipe.radius is None else graph.model, [sample])


def class_places(guesses: NDArray[Any], own: Sequence[str], recipe: CertificateRecipe) -> Array:
    """From places among a predictor's `own` classes to those in the recipe. No answer is −1."""
    places = np.array([positions(recipe.classes).get(label, -1) for label in own])
    return np.where(guesses < 0, -1, places[np.maximum(guesses, 0)])


def in_column_order(sample: Sample, recipe: CertificateRecipe) -> Sample:
    """A table with just the columns that the user's model learned from, in their order."""
    if not (recipe.columns and sample.columns and is_table(sample.first)):
        return sample
    places = find_columns([tidy(str(title)) for title in sample.first.columns], recipe.columns)
    if lacking := [name for name, at in zip(recipe.columns, places, strict=True) if at is None]:
        raise InputError(f"{sample.name} lacks the columns {listing(lacking)}.")
    return replace(
        sample,
        shape=(len(places),),
        read=lambda: ((x.iloc[:, places], y) for x, y in sample.read()),
        columns=recipe.columns,
        row_numbers=(),
        aside=(),
    )


def how_to_rebuild(recipe: CertificateRecipe) -> str:
    """What to do about a predictor that is not in the certificate's folder."""
    if recipe.arch == names.GAUSSIAN:
        return f"Give the module that the posterior is for, as {argument('model')}."
    data = f"the training data as {argument('train')}"
    if recipe.arch == names.FIT:
        return (
            f"Give the model that the training function returned, as {argument('model')}. To "
            f"train it again instead, give that function as {argument('fit')} and {data}."
        )
    return f"It holds training rows. Give {data}, and it is rebuilt from them."


class StoredPredictor:
    """What `Certificate.predict` runs. `model` is the user's own, if it is at hand."""

    def __init__(
        self, certificate: "Certificate", files: Mapping[str, bytes], model: Any = None
    ) -> None:
        self.recipe, self.label = certificate.recipe, certificate.label
        self.stochastic = certificate.predictor == "stochastic"
        self.files, self.model = files, model

    def predict(self, x: Any, seed: int | None, trust: bool) -> NDArray[Any]:
        """The label of each row."""
        if seed is not None:
            check_count("seed", seed)
        labels = typed_labels(self.recipe.classes)
        if isinstance(x, Sized) and not hasattr(x, "tocsr") and not len(x):
            return labels[:0]
        sample = self._opened(x)
        with without_store():  # New rows are seldom seen twice, and may be private.
            guesses = self.guesses(sample, seed, trust)
        if guesses.min() < 0:
            place = sample.place(int(guesses.argmin()))
            raise InputError(f"The model's answer for {place} is a tie, or none of the classes.")
        return labels.take(guesses)

    def _opened(self, x: Any) -> Sample:
        options = self.recipe.stored_options("drop", "rotate")
        if isinstance(x, str | os.PathLike) or (options.get("drop") and is_frame(x)):
            options["label"] = self.label
            return open_sample(x, options, labelled=False, inputs=self.recipe.columns)
        return read_pair(x, None, "x")

    def guesses(self, sample: Sample, seed: int | None, trust: bool) -> NDArray[Any]:
        """Each row's class, by its place in the list, or −1 where the model names none."""
        recipe = self.recipe
        if self._stage is not None:
            sample = self._stage.apply(sample)
        if recipe.arch in names.USERS_MODELS:
            return self._users_guesses(replace(sample, layout=recipe.layout), seed, trust)
        rows = model_inputs(
            sample,
            input_shape=recipe.input_shape,
            model_columns=recipe.columns,
            layout=recipe.layout,
        ).astype(np.float32, copy=False)
        scores = self._drawn(rows, seed) if self.stochastic else self._graph.scores(rows)
        return np.asarray(scores.argmax(1))

    @cached_property
    def _stage(self) -> RowEncoder | None:
        return stored_stage(self.recipe, self.files)

    def _users_guesses(self, sample: Sample, seed: int | None, trust: bool) -> NDArray[Any]:
        recipe = self.recipe
        if self.model is None:
            self.model = unpickled(names.PICKLE, self._file(names.PICKLE), trust)
        sample = in_column_order(sample, recipe)
        predictor = users_predictor(self.model, sample, recipe, {"trust": trust})
        if recipe.arch != names.GAUSSIAN:
            return class_places(evaluate(predictor, sample).guesses, predictor.classes, recipe)
        from genbound._certify.gaussian import draw_scores, unpack  # Imports torch.

        posterior = unpack(self._file(names.POSTERIOR))[1]
        rng = np.random.default_rng(seed)
        scores = draw_scores(predictor, sample, posterior, np.arange(sample.n)[:, None], rng)
        return class_places(np.concatenate(scores).argmax(1), predictor.classes, recipe)

    def _drawn(self, rows: NDArray[np.float32], seed: int | None) -> NDArray[np.float32]:
        weights = self._graph.inputs - math.prod(self.recipe.input_shape)
        fresh, scores = np.random.default_rng(), []
        for i, row in enumerate(track(rows.reshape(len(rows), -1), "Predicting")):
            rng = fresh if seed is None else stream(seed, f"row {i}", row.tobytes())
            noise = rng.standard_normal(weights, np.float32)
            scores.append(self._graph.scores(np.concatenate([row, noise])[None]))
        return np.concatenate(scores)

    @cached_property
    def _graph(self) -> StoredGraph:
        name = names.SAMPLER if self.stochastic else names.MODEL
        return StoredGraph(name, self._file(name))

    def _file(self, name: str) -> bytes:
        if name not in self.files:
            raise InputError(
                f"The predictor is not in the certificate's folder. {how_to_rebuild(self.recipe)}"
            )
        return self.files[name]


def typed_labels(classes: tuple[str, ...]) -> NDArray[Any]:
    """The classes as integers or booleans if they all are, and otherwise as text."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", label) for label in classes):
        return np.array([int(label) for label in classes])
    if set(classes) == {"False", "True"}:
        return np.array([label == "True" for label in classes])
    return np.array(classes)
