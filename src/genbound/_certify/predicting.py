"""Running a certificate's predictor from its files, and counting its errors."""

import math
import os
import pickle
import re
import tempfile
from collections.abc import Mapping, Sequence, Sized
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray

from genbound._base.errors import InputError, argument, blame, check_count
from genbound._base.files import write_file
from genbound._base.progress import track
from genbound._certify import names
from genbound._certify.certificate import Certificate, CertificateRecipe, Rules
from genbound._certify.encoding import RowEncoder, stored_stage
from genbound._certify.names import ForgedError, IncompleteError
from genbound._certify.split import stream
from genbound._data.arrays import read_pair
from genbound._data.examples import model_inputs
from genbound._data.rows import Rows
from genbound._data.sample import open_sample
from genbound._data.source import Sample
from genbound._models.evaluation import Answers, evaluate
from genbound._models.feature_store import without_store
from genbound._models.kinds.estimator import Estimator
from genbound._models.kinds.onnx_model import OnnxModel
from genbound._models.model import Convert, ModelOptions, UserModel
from genbound._models.predictor import open_predictor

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
            self._model = OnnxModel(Path(folder, name))
        self.classes, self.input_shape = self._model.classes, self._model.input_shape
        self.named_columns = self._model.columns
        self.named_backbone = self._model.backbone
        """Its rows are that backbone's features already, so `backbone` stays unset."""
        if self._model.label_name or len(self._model.inputs) > 1 or self.input_shape is None:
            raise ForgedError(f"{name} does not give scores for one input of a fixed shape.")
        self.inputs = math.prod(self.input_shape)

    def conversions(self, rows: Rows) -> Sequence[Convert]:
        return [np.asarray]

    def call(self, argument: NDArray[np.float32]) -> NDArray[np.float32]:
        """A score for each class. One output f stands for (0, f), and no answer for a tie."""
        scores = self._model.scores(self._model.feeds(0, argument)).reshape(len(argument), -1)
        scores = np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores
        return np.where(np.isfinite(scores).all(1, keepdims=True), scores, 0)

    def scores(self, argument: NDArray[np.float32]) -> NDArray[np.float32]:
        """`call` on any number of rows."""
        pieces = np.array_split(argument, min(len(argument), 1 + argument.size // _BATCH_VALUES))
        with blame(f"{self.name} does not run"):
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
    with blame(f"{name} is not a valid ONNX model"):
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
    with blame(f"The weight {tensor.name} is damaged"):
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

    with blame(f"Cannot store the fitted {type(estimator).__name__}"):
        return bytes(cloudpickle.dumps(estimator))


def unpickled(content: bytes, trust: bool) -> Any:
    """The estimator in a file, if the user trusts that file."""
    if not trust:
        raise IncompleteError(
            f"The predictor is an estimator in {names.PICKLE}, a pickle, which can run any code "
            f"when it is loaded. If you trust whoever made it, pass {argument('trust', True)}."
        )
    try:
        with blame(f"Cannot load {names.PICKLE}, which needs the packages that wrote it"):
            return pickle.loads(content)
    except ValueError as error:
        raise IncompleteError(str(error)) from error


def estimator_answers(estimator: Any, sample: Sample, classes: tuple[str, ...]) -> Answers:
    """What its own `predict` says on each row."""
    model = Estimator(estimator, type(estimator).__name__)
    model.classes = None  # The rows that it learned from may lack a class.
    return evaluate(open_predictor(model, [sample], ModelOptions(classes=classes)), sample)


# The errors of a predictor as it is stored, counted by the one evaluator.
#
# A margin within a small allowance of zero counts as an error, so that another machine's rounding
# cannot overturn a certificate. A row's shortfall is how far its margin is below that allowance, in
# allowances: from 0 up it is an error, and from 1 up it is one on any machine.


UNSTEADY = (
    "The model's answer for a row is not finite, is random, or depends on the other rows of the "
    "batch, as with BatchNorm without running statistics. No bound holds for such a model."
)


def stored_shortfalls(
    x: Rows,
    y: NDArray[np.int64],
    files: Mapping[str, bytes],
    recipe: CertificateRecipe,
    rules: Rules,
    trust: bool,
) -> NDArray[np.float64]:
    """The shortfall of each row, for the deterministic predictor in `files`."""
    sample = read_pair(x, np.array(recipe.classes)[y], "the rows that test it")
    if recipe.arch == names.ESTIMATOR:
        answers = estimator_answers(unpickled(files[names.PICKLE], trust), sample, recipe.classes)
    else:
        graph = StoredGraph(names.MODEL, files[names.MODEL])
        named = graph.classes, graph.input_shape, graph.named_columns
        if named != (recipe.classes, recipe.input_shape, recipe.columns):
            raise ForgedError(f"{names.MODEL} names other classes or inputs than the certificate.")
        if graph.named_backbone != recipe.backbone:
            raise ForgedError(f"{names.MODEL} names another backbone than the certificate.")
        answers = evaluate(open_predictor(graph, [sample]), sample, partial(_leads, rules))
    if answers.one_at_a_time:
        raise InputError(UNSTEADY)
    # An estimator answers with labels, which are right or wrong beyond any allowance.
    leads = np.inf if answers.measured is None else answers.measured
    return np.where(answers.wrong, 1 + leads, 1 - leads)


def _leads(rules: Rules, scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """How far each row's largest score is above the next, in allowances."""
    second, first = np.partition(scores, -2, axis=1)[:, -2:].T
    allowance = rules.allowance * np.maximum(np.abs(scores).max(1), rules.least_logit)
    return np.asarray((first - second) / allowance)


class StoredPredictor:
    """What `Certificate.predict` runs."""

    def __init__(self, certificate: Certificate) -> None:
        self.recipe, self.files = certificate.recipe, certificate._files
        self.label = certificate.label
        self.stochastic = certificate.predictor == "stochastic"
        self._is_own = isinstance(certificate._source, dict)
        self._estimator: Any = None

    def predict(self, x: Any, seed: int | None, trust: bool) -> NDArray[Any]:
        """The label of each row."""
        if seed is not None:
            check_count("seed", seed)
        labels = typed_labels(self.recipe.classes)
        if isinstance(x, Sized) and not hasattr(x, "tocsr") and not len(x):
            return labels[:0]
        if isinstance(x, str | os.PathLike):
            sample = open_sample(x, label=self.label, labelled=False, inputs=self.recipe.columns)
        else:
            sample = read_pair(x, None, "x")
        with without_store():  # New rows are seldom seen twice, and may be private.
            return labels.take(self.guesses(sample, seed, trust))

    def guesses(self, sample: Sample, seed: int | None, trust: bool) -> NDArray[Any]:
        """Each row's class, by its place in the list."""
        recipe = self.recipe
        if self._stage is not None:
            sample = self._stage.apply(sample)
        if recipe.arch == names.ESTIMATOR:
            return self._estimated(sample, trust)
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

    def _estimated(self, sample: Sample, trust: bool) -> NDArray[Any]:
        if self._estimator is None:
            self._estimator = unpickled(self._file(names.PICKLE), trust or self._is_own)
        guesses = estimator_answers(self._estimator, sample, self.recipe.classes).guesses
        if guesses.min() < 0:
            place = sample.place(int(guesses.argmin()))
            raise InputError(f"The estimator's answer for {place} is none of the classes.")
        return guesses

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
            raise InputError(f"The certificate lists no {name}, so it cannot predict.")
        return self.files[name]


def typed_labels(classes: tuple[str, ...]) -> NDArray[Any]:
    """The classes as integers or booleans if they all are, and otherwise as text."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", label) for label in classes):
        return np.array([int(label) for label in classes])
    if set(classes) == {"False", "True"}:
        return np.array([label == "True" for label in classes])
    return np.array(classes)
