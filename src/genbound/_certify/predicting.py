"""A certificate's stored predictor: running it, and comparing it with one that was rebuilt.

Only the user's own posterior needs torch.
"""

import math
import os
import pickle
import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from numpy.typing import NDArray

from genbound._base.errors import InputError, argument, check_count, reraise
from genbound._base.options import Options
from genbound._base.progress import track
from genbound._certify.recipe import (
    ANSWER_OPTIONS,
    Arch,
    CertificateRecipe,
    File,
    IncompleteError,
    stream,
)
from genbound._certify.rows import TableEncoding, in_column_order, stored_stage
from genbound._data.examples import model_inputs
from genbound._data.labels import Array, label_text, positions
from genbound._data.rows import Sample, is_frame, is_sparse, read_pair
from genbound._data.sample import open_sample
from genbound._models.evaluation import evaluate
from genbound._models.model import UserModel, possible_shapes, without_store
from genbound._models.onnx_model import OnnxModel
from genbound._models.opening import open_model
from genbound._models.predictor import Predictor, open_predictor

if TYPE_CHECKING:
    from genbound._certify.certificate import Certificate
    from genbound._models.torch.backbones import Backbone

_BATCH_VALUES, _COMPARED_ROWS = 2**17, 256


class StoredGraph(UserModel):
    """An ONNX file of a certificate. It takes a backbone's features, and not the pictures."""

    def __init__(self, name: str, content: bytes) -> None:
        super().__init__(content, name)
        self.model = OnnxModel(Path(name), content=content)
        self.classes, self.input_shape = self.model.classes, self.model.input_shape
        if self.model.label_name or len(self.model.inputs) > 1 or self.input_shape is None:
            raise InputError(f"{name} does not give scores for one input of a fixed shape.")
        self.inputs = math.prod(self.input_shape)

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

    def with_noise(self, row: Array, rng: np.random.Generator) -> NDArray[np.float32]:
        """The input for one row. A sampler also takes a standard normal for each weight."""
        noise = rng.standard_normal(self.inputs - row.size, np.float32)
        return np.concatenate([row.ravel(), noise])[None] if len(noise) else row[None]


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


def users_predictor(
    model: Any, sample: Sample, recipe: CertificateRecipe, options: Options
) -> Predictor:
    """The user's own model, ready for the sample. `options` are for opening a model's file."""
    options = {**options, **recipe.stored_options(*ANSWER_OPTIONS)}
    opened = open_model(model, options, possible_shapes(sample))
    named = {label_text(label) for label in opened.classes or ()}
    if opened.answers_labels:
        opened.classes = None  # The rows that it learned from may lack a class.
    elif named == set(recipe.classes):  # Its scores are in its own order.
        return open_predictor(opened, [sample], {**options, "classes": None})
    return open_predictor(opened, [sample], {**options, "classes": recipe.classes})


def class_places(guesses: NDArray[Any], own: Sequence[str], recipe: CertificateRecipe) -> Array:
    """From places among a predictor's `own` classes to those in the recipe. No answer is −1."""
    places = np.array([positions(recipe.classes).get(label, -1) for label in own])
    return np.where(guesses < 0, -1, places[np.maximum(guesses, 0)])


def typed_labels(classes: tuple[str, ...]) -> NDArray[Any]:
    """The classes as integers or booleans if they all are, and otherwise as text."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", label) for label in classes):
        return np.array([int(label) for label in classes])
    if set(classes) == {"False", "True"}:
        return np.array([label == "True" for label in classes])
    return np.array(classes)


def not_stored(recipe: CertificateRecipe) -> str:
    """What to tell the user about a predictor that is not in the certificate's folder."""
    data = f"the training data as {argument('train')}"
    remedy = f"It holds training rows. Give {data}, and it is rebuilt from them."
    if recipe.arch == Arch.GAUSSIAN:
        remedy = f"Give the module that the posterior is for, as {argument('model')}."
    elif recipe.arch == Arch.FIT:
        remedy = (
            f"Give the model that the training function returned, as {argument('model')}. To "
            f"train it again instead, give that function as {argument('fit')} and {data}."
        )
    return f"The predictor is not in the certificate's folder. {remedy}"


@dataclass(eq=False)
class StoredPredictor:
    """What `Certificate.predict` runs."""

    certificate: "Certificate"
    files: Mapping[str, bytes]
    """These may include a rebuilt predictor, which the certificate's folder lacks."""
    model: Any = None
    """The user's own model, if it is at hand."""

    def predict(self, x: Any, seed: int | None, trust: bool) -> NDArray[Any]:
        """The label of each row."""
        if seed is not None:
            check_count("seed", seed)
        recipe = self.certificate.recipe
        labels, options = typed_labels(recipe.classes), recipe.stored_options("drop", "rotate")
        if isinstance(x, Sized) and not is_sparse(x) and not len(x):
            return labels[:0]
        if isinstance(x, str | os.PathLike) or (options.get("drop") and is_frame(x)):
            options["label"] = self.certificate.label
            sample = open_sample(x, options, labelled=False, inputs=recipe.columns)
        else:
            sample = read_pair(x, None, "x")
        with without_store():  # New rows are seldom seen twice, and may be private.
            guesses = self.guesses(sample, seed, trust)
        if guesses.min() < 0:
            place = sample.place(int(guesses.argmin()))
            raise InputError(f"The model's answer for {place} is a tie, or none of the classes.")
        return labels.take(guesses)

    def guesses(self, sample: Sample, seed: int | None, trust: bool = False) -> NDArray[Any]:
        """Each row's class, by its place in the list, or −1 where the model names none."""
        recipe = self.certificate.recipe
        if self._stage is not None:
            sample = self._stage.apply(sample)
        sample = replace(sample, layout=sample.layout or recipe.layout)
        if recipe.arch in Arch.USERS_MODELS:
            return self._users_guesses(replace(sample, layout=recipe.layout), seed, trust)
        rows = model_inputs(sample, input_shape=recipe.input_shape, model_columns=recipe.columns)
        rows = rows.astype(np.float32, copy=False)
        if self._graph.name == File.MODEL:
            return np.asarray(self._graph.scores(rows).argmax(1))
        fresh, guesses = np.random.default_rng(), []
        for i, row in enumerate(track(rows.reshape(len(rows), -1), "Predicting")):
            rng = fresh if seed is None else stream(seed, f"row {i}", row.tobytes())
            guesses.append(self._graph.scores(self._graph.with_noise(row, rng)).argmax())
        return np.array(guesses)

    def _users_guesses(self, sample: Sample, seed: int | None, trust: bool) -> NDArray[Any]:
        recipe = self.certificate.recipe
        if self.model is None:
            self.model = unpickled(File.PICKLE, self._file(File.PICKLE), trust)
        sample = in_column_order(sample, recipe)
        predictor = users_predictor(self.model, sample, recipe, {"trust": trust})
        if recipe.arch != Arch.GAUSSIAN:
            return class_places(evaluate(predictor, sample).guesses, predictor.classes, recipe)
        from genbound._certify.gaussian import draw_scores, unpack  # Imports torch.

        posterior, rng = unpack(self._file(File.POSTERIOR)), np.random.default_rng(seed)
        scores = draw_scores(predictor, sample, posterior, np.arange(sample.n)[:, None], rng)
        return class_places(scores.argmax(1), predictor.classes, recipe)

    @cached_property
    def _stage(self) -> "Backbone | TableEncoding | None":
        return stored_stage(self.certificate.recipe, self.files)

    @cached_property
    def _graph(self) -> StoredGraph:
        name = File.SAMPLER if self.certificate.predictor == "stochastic" else File.MODEL
        return StoredGraph(name, self._file(name))

    def _file(self, name: str) -> bytes:
        if name not in self.files:
            raise InputError(not_stored(self.certificate.recipe))
        return self.files[name]


def check_same_graph(name: str, stored: bytes, rebuilt: bytes, x: Array) -> bool:
    """Refuse a stored graph that is not the rebuilt one. Returns whether the weights are equal.

    Names, the order of nodes and attributes left at their defaults make no difference. Another
    processor may have rounded the weights otherwise. Both must answer alike on some rows of `x`.
    """
    if stored == rebuilt:
        return True
    with reraise(f"{name} is not a valid ONNX model"):
        models = [onnx.load_model_from_string(content) for content in (stored, rebuilt)]
        (operations, weights), (own_operations, own_weights) = map(_canonical_form, models)
    marks, own_marks = (sorted((x.key, x.value) for x in one.metadata_props) for one in models)
    if [mark for mark in marks if mark[0].startswith("genbound.")] != own_marks:
        raise InputError(f"{name} names other classes, columns or preprocessing than it should.")
    alike = operations is not None and operations == own_operations
    pairs = list(zip(weights, own_weights, strict=True)) if alike else []
    if not all(_rounded_alike(*pair) for pair in pairs):
        raise InputError(f"{name} is not the certified predictor: its weights differ.")
    graphs, rng = [StoredGraph(name, own) for own in (stored, rebuilt)], stream(0, "verify", stored)
    for row in x[rng.permutation(len(x))[:_COMPARED_ROWS]]:
        whole = graphs[1].with_noise(row, rng)
        a, b = (graph.scores(whole) for graph in graphs)
        if a.shape != b.shape or not np.allclose(a, b, rtol=0, atol=2e-3 * np.abs(b).max()):
            raise InputError(f"{name} is not the certified predictor: it answers differently.")
    if not alike:
        raise IncompleteError(
            f"The bound was recomputed, but {name} does not have the operations that this "
            "installation writes for the certified predictor. The two agree on random training "
            "rows, which shows nothing of other inputs. Verify with the versions of genbound, "
            "torch and onnxscript that wrote it."
        )
    return all(np.array_equal(*pair) for pair in pairs)


def _canonical_form(model: onnx.ModelProto) -> tuple[list[object] | None, list[Array]]:
    """A graph's operations and weights, in the order that a walk from its output meets them.

    There are no operations if a name or an operation could have a second meaning.
    """
    graph, opsets = model.graph, {x.domain: x.version for x in model.opset_import}
    makers = {value: node for node in graph.node for value in node.output if value}
    names = [x.name for x in (*graph.input, *graph.initializer)]
    names += [value for node in graph.node for value in node.output if value]
    repeated = len(set(names)) < len(names) or len(opsets) < len(model.opset_import)
    if repeated or model.functions or graph.sparse_initializer or len(graph.input) != 1:
        return None, []
    constants = {x.name: x for x in graph.initializer}
    for value, node in makers.items():
        if node.op_type == "Constant" and not node.domain and node.attribute[0].name == "value":
            constants[value] = node.attribute[0].t
    kind = graph.input[0].type.tensor_type
    form: list[object] = [kind.elem_type, [x.dim_value for x in kind.shape.dim], len(graph.output)]
    weights, seen, waiting = [], {names[0]: -1}, [x.name for x in graph.output]
    while waiting:
        if (value := waiting.pop()) in seen:
            form.append(seen[value])
        elif value in constants:
            if constants[value].data_location == onnx.TensorProto.EXTERNAL:
                raise InputError(f"The weight {value} is in a side file, which is not allowed.")
            array = onnx.numpy_helper.to_array(constants[value])
            # Whole numbers, such as a shape or an axis, are part of the operation.
            real = array.dtype.kind == "f"
            form.append((array.dtype, array.shape, None if real else array.tobytes()))
            weights += [array] if real else []
        elif value in makers and (operation := _operation(makers[value], opsets)):
            # An optional input that is left out has a blank name, or none if it comes last.
            inputs = {at: name for at, name in enumerate(makers[value].input) if name}
            seen[value] = len(form)
            form.append((operation, list(inputs), list(makers[value].output).index(value)))
            waiting += inputs.values()
        else:
            return None, []
    return form, weights


def _operation(node: onnx.NodeProto, opsets: dict[str, int]) -> tuple[object, ...] | None:
    """What a node computes, with its defaults filled in, or `None` if that cannot be told."""
    version = opsets.get(node.domain, 0)
    if not onnx.defs.has(node.op_type, version, node.domain):
        return None
    schema = onnx.defs.get_schema(node.op_type, version, node.domain)
    attributes = {key: x.default_value for key, x in schema.attributes.items()}
    attributes |= {x.name: x for x in node.attribute}
    if any(x.HasField("g") for x in attributes.values()):  # A body reads values by name.
        return None
    values = {key: onnx.helper.get_attribute_value(x) for key, x in attributes.items() if x.type}
    outputs = [at for at, name in enumerate(node.output) if name]
    return node.domain, node.op_type, schema.since_version, outputs, values


def _rounded_alike(stated: Array, own: Array) -> bool:
    sizes = np.abs(own[np.isfinite(own)]).astype(np.float64)
    # The lesser of two middle values, so that one huge entry excuses nothing in the others.
    usual = np.quantile(sizes, 0.5, method="lower") if sizes.size else 0
    return np.allclose(stated.astype(np.float64), own, rtol=1e-4, atol=1e-3 * usual)
