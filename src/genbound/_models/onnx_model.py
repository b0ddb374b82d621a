"""An ONNX file, opened safely and run by onnxruntime."""

import json
import math
import os
import sys
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, uses_external_data
from pydantic import TypeAdapter

from genbound._base.errors import InputError, argument, reraise
from genbound._base.files import in_use
from genbound._base.text import listing
from genbound._data.examples import Preprocessing, Shape, find_columns
from genbound._data.labels import Array
from genbound._data.rows import Rows, count, is_table
from genbound._models.model import MARK, BackboneRecord, Known, UserModel, as_answers, in_pieces_of

MAX_BYTES = 2**31 - 1
MAX_NODES = 100_000
MAX_NESTING = 16
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, 0)
_SAME_VALUES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Transpose"}
_AFFINE = {"Gemm", "MatMul", "Conv"}


def load(path: Path, content: bytes | None = None) -> onnx.ModelProto:
    """The model with its side files read in, once it is known to be within the limits.

    A model that is given as `content` may have no side file, and `path` only names it.
    """
    size = path.stat().st_size if content is None else len(content)
    _check_size(path, size)
    with reraise(f"{path} is not an ONNX model, or is cut short"):
        model = onnx.load_model_from_string(path.read_bytes() if content is None else content)
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise InputError(f"{path} is not an ONNX model, or is cut short: it holds no whole graph.")
    if _count_nodes(path, model.graph, 0) > MAX_NODES:
        raise InputError(f"{path} has more than {MAX_NODES:,} nodes, which is genbound's limit.")
    outside = list(filter(uses_external_data, _get_all_tensors(model)))
    if outside and content is not None:
        raise InputError(f"{path} needs a side file for {outside[0].name}, and may have none.")
    _check_size(path, size + sum(_side_file_bytes(path, tensor) for tensor in outside))
    with reraise(f"Cannot read the side files of {path}"):
        onnx.load_external_data_for_model(model, str(path.parent))
    with reraise(f"{path} is not a valid ONNX model"):
        _sort(model.graph)
    return model


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} holds {size:,} bytes. genbound reads ONNX models up to 2 GiB.")


def _count_nodes(path: Path, graph: onnx.GraphProto, depth: int) -> int:
    if depth > MAX_NESTING:
        raise InputError(f"{path} nests graphs more than {MAX_NESTING} deep, genbound's limit.")
    inner = (body for node in graph.node for body in subgraphs(node))
    return len(graph.node) + sum(_count_nodes(path, body, depth + 1) for body in inner)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The bodies of an `If`, `Loop` or `Scan`."""
    return [a.g for a in node.attribute if a.HasField("g")]


def reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, those read inside its bodies included."""
    inner = [x for graph in subgraphs(node) for part in graph.node for x in reads(part)]
    return [name for name in (*node.input, *inner) if name]


def _side_file_bytes(path: Path, tensor: onnx.TensorProto) -> int:
    with reraise(f"{path} describes the side file of {tensor.name} wrongly"):
        info = ExternalDataInfo(tensor)
        file = (path.parent / info.location).resolve()
    if not file.is_relative_to(path.parent.resolve()):
        fault = "is outside the model's folder. Side files must stand in that folder"
    elif not file.is_file():
        fault = "is not beside it"
    elif (available := in_use(file).stat().st_size - (info.offset or 0)) < (info.length or 1):
        fault = f"is cut short before the end of {tensor.name}"
    else:
        return int(info.length or available)
    raise InputError(f"{path} needs its side file {info.location}, which {fault}.")


def _sort(graph: onnx.GraphProto) -> None:
    nodes = list(graph.node)
    maker = {name: index for index, node in enumerate(nodes) for name in node.output}
    sources = {i: [maker[x] for x in reads(node) if x in maker] for i, node in enumerate(nodes)}
    if any(source >= index for index, listed in sources.items() for source in listed):
        ordered = [nodes[index] for index in TopologicalSorter(sources).static_order()]
        del graph.node[:]
        graph.node.extend(ordered)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """A node's attributes by name."""
    with reraise(f"The ONNX node {node.name or node.op_type} has a damaged attribute"):
        values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        return {key: x.decode() if isinstance(x, bytes) else x for key, x in values.items()}


def _threads() -> int:
    """As many as torch uses, or would. 0 leaves the choice to onnxruntime."""
    if "torch" in sys.modules:
        return int(sys.modules["torch"].get_num_threads())
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() else 0


def session(model: onnx.ModelProto, outputs: Sequence[str], *, optimize: bool = True) -> Any:
    """An onnxruntime session that gives the named tensors, inner ones too."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = _threads()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        exposed.SerializeToString(),
        options,
        providers=["CPUExecutionProvider"],
        enable_fallback=False,
    )


@dataclass(frozen=True)
class Input:
    """One input of the graph. A size that is left open is 0."""

    name: str
    dtype: np.dtype[Any]
    rows: int
    shape: Shape

    def cast(self, values: Any) -> Array:
        """The values in the input's type. Only floats may be rounded."""
        x = np.asarray(values)
        if self.dtype.kind == "O":
            if x.dtype.kind in "biuf" and not np.isnan(x).all():
                raise ValueError(f"its input {self.name} takes text, and these are numbers")
            x = x.astype(object)
        else:
            with np.errstate(all="ignore"):
                given, x = x, x.astype(self.dtype)
            if self.dtype.kind != "f" and not np.array_equal(x, given):
                raise ValueError(f"it takes {self.dtype} values, and these are not such")
        return x[:, None] if x.ndim == 1 and len(self.shape) == 1 else x


@dataclass(frozen=True)
class Feeds:
    """Rows as one or more dictionaries for onnxruntime, each of `size` rows."""

    pieces: list[dict[str, Array]]
    size: int
    rows: int


class OnnxModel(UserModel):
    """Its answers are its label output if it has one, and otherwise its scores."""

    picks_output = True

    def __init__(self, path: Path, output: str | int | None = None, content: bytes | None = None):
        self.proto = load(path, content)
        super().__init__(path, path.name)
        graph = self.proto.graph
        self.inputs = _inputs(path, graph)
        self.score_name, self.label_name = _outputs(path, graph, output)
        makers = {name: node for node in graph.node for name in node.output}
        self._makers = defaultdict(onnx.NodeProto, makers)
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        with reraise(f"{path} has damaged metadata"):
            own = (x for x in self.proto.metadata_props if x.key.startswith("genbound."))
            marks = {x.key: json.loads(x.value) for x in own}
            self.classes = tuple(marks.get("genbound.classes", ())) or self._recorded_classes()
            self.columns = tuple(map(str, marks.get("genbound.columns", ()))) or None
            if MARK in marks:
                self.backbone = TypeAdapter(BackboneRecord).validate_python(marks[MARK])
                self.assumptions = (self.backbone.assumption,)
            declared = marks.get("genbound.preprocessing")
            self.declared = Preprocessing.parse(**declared) if declared else None
        self.preprocesses = bool(self.declared or self.backbone)
        if len(self.inputs) > 1:
            self.columns = tuple(x.name for x in self.inputs)
        elif self.inputs[0].shape and all(self.inputs[0].shape):
            self.input_shape = self.inputs[0].shape
        if self.label_name:
            self.answers_labels = True
            self.answers_positions = self._maker(self.label_name, "Cast").op_type == "ArgMax"
        self._sessions: dict[str, Any] = {}
        self.session(self.label_name or self.score_name)

    def session(self, output: str) -> Any:
        """A session that gives one of the graph's tensors."""
        if output not in self._sessions:
            refusal = f"onnxruntime cannot run {self.source}"
            if [_widths(x) for x in self.proto.graph.output] == [{1}]:
                refusal += ", which has one output and may be a regressor, not a classifier"
            with reraise(refusal):
                self._sessions[output] = session(self.proto, [output])
        return self._sessions[output]

    def takes_array(self, table: Rows) -> bool:
        return len(self.inputs) == 1 and self.inputs[0].dtype.kind != "O"

    def categories(self, table: Rows) -> dict[int, Known]:
        """An input of strings may have any value that one of the graph's encoders lists."""
        text = {x.name for x in self.inputs if x.dtype.kind == "O"}
        if not text:
            return {}
        nodes = self.proto.graph.node
        listed = (x for node in nodes for a in node.attribute for x in a.strings)
        known = ["nan", *{x.decode(errors="replace") for x in listed}]
        one = len(self.inputs) == 1
        return {at: Known(known) for at, title in enumerate(table.columns) if one or title in text}

    def convert(self, rows: Rows) -> Feeds:
        if len(self.inputs) > 1 and not (is_table(rows) or isinstance(rows, dict | tuple)):
            raise InputError(
                f"{self.source} has the inputs {listing(x.name for x in self.inputs)}. Give a "
                "table or dictionaries with those names."
            )
        return self.feeds(self.inputs[0].rows, rows)

    def call(self, argument: Feeds) -> Array:
        return self.run(self.label_name or self.score_name, argument)

    def class_scores(self, argument: Feeds) -> Array | None:
        return self.scores(argument) if self.score_name else None

    def scores(self, argument: Feeds) -> Array:
        return self.run(self.score_name, argument)

    def run(self, output: str, feeds: Feeds) -> Array:
        """One of the graph's tensors, with a row for each example."""
        session = self.session(output)
        results = [session.run([output], piece)[0] for piece in feeds.pieces]
        if len(results) == 1 and feeds.size == feeds.rows:
            return np.asarray(results[0])
        each = as_answers(results[0], feeds.size).shape[1:]
        return np.stack(results).reshape(len(results) * feeds.size, *each)[: feeds.rows]

    def class_count(self, argument: Feeds) -> int | None:
        if self.classes or not (self.score_name and self.label_name):
            return super().class_count(argument)
        return max(2, self.scores(argument).size // argument.rows)

    def proven_threshold(self, argument: Feeds, output: tuple[Any, ...]) -> float | None:
        last = self._maker(self.score_name)
        if last.op_type == "Add" and any(x in self._weights for x in last.input):
            return 0.0 if _AFFINE & {self._maker(x).op_type for x in last.input} else None
        return 0.5 if last.op_type == "Sigmoid" else 0.0 if last.op_type in _AFFINE else None

    def epsilon(self, rows: Rows) -> float:
        types = {tensor.data_type for tensor in self._weights.values()}
        if onnx.TensorProto.FLOAT16 in types:
            return float(np.finfo(np.float16).eps)
        double = self.inputs[0].dtype == np.float64 and onnx.TensorProto.FLOAT not in types
        return float(np.finfo(np.float64 if double else np.float32).eps)

    def feeds(self, size: int, rows: Rows) -> Feeds:
        """The rows in pieces of `size`, or in one piece if that is 0."""
        if is_table(rows) and len(self.inputs) > 1:
            rows = {str(title): column.to_numpy() for title, column in rows.items()}
        elif is_table(rows):
            rows = rows.to_numpy() if self.inputs[0].shape else rows.iloc[:, 0].to_numpy()
        if isinstance(rows, dict):
            found = find_columns(list(map(str, rows)), [x.name for x in self.inputs])
            if None in found:
                raise ValueError(f"its input {self.inputs[found.index(None)].name} is not given")
            given = list(rows.values())
            rows = tuple(given[at] for at in found if at is not None)
        parts = rows if isinstance(rows, tuple) else (rows,)
        cast = {x.name: x.cast(part) for x, part in zip(self.inputs, parts, strict=True)}
        n = count(cast)
        return Feeds(in_pieces_of(size, cast) if size else [cast], size or n, n)

    def _maker(self, name: str, *also_through: str) -> onnx.NodeProto:
        """The node that gave a tensor its values. An input or a weight has an empty one."""
        node: onnx.NodeProto = self._makers[name]
        while node.op_type in (*_SAME_VALUES, *also_through) and node.input:
            node = self._makers[node.input[0]]
        return node

    def _recorded_classes(self) -> tuple[Any, ...] | None:
        """The labels that scikit-learn's exporter records nearest to the output.

        Those further in belong to the members of an ensemble.
        """
        waiting, seen = deque([self.label_name or self.score_name]), set()
        while waiting:
            node = self._makers[waiting.popleft()]
            for key, values in attributes(node).items():
                if key.startswith("classlabels_") and values:
                    return tuple(x.decode() if isinstance(x, bytes) else x for x in values)
            table = node.op_type == "ArrayFeatureExtractor" and node.input[0] in self._weights
            if self.label_name and table:
                return tuple(onnx.numpy_helper.to_array(self._weights[node.input[0]]).tolist())
            waiting.extend(x for x in node.input if x not in seen)
            seen.update(node.input)
        zipped = (node for node in self.proto.graph.node if node.op_type == "ZipMap")
        for values in (x for node in zipped for x in attributes(node).values()):
            return tuple(x.decode() if isinstance(x, bytes) else x for x in values)
        return None


def _inputs(path: Path, graph: onnx.GraphProto) -> list[Input]:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = []
    for given in (x for x in graph.input if x.name not in weights):
        kind = given.type.tensor_type
        with reraise(f"{path} has an input that is no tensor"):
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        rows, *shape = [max(0, dim.dim_value) for dim in kind.shape.dim] or [0]
        if math.prod(size or 1 for size in (rows, *shape)) > MAX_BYTES // 8:
            raise InputError(
                f"{path} declares an input of shape {(rows, *shape)}, past genbound's limit."
            )
        inputs.append(Input(given.name, dtype, rows, tuple(shape)))
    if not inputs:
        raise InputError(f"{path} has no input.")
    return inputs


def _outputs(path: Path, graph: onnx.GraphProto, wanted: str | int | None) -> tuple[str, str]:
    """The names of the scores and of the predicted labels. One of them may be empty."""
    zips = (node for node in graph.node if node.op_type == "ZipMap" and node.input and node.output)
    zipped = {node.output[0]: node.input[0] for node in zips}
    scores = [x.name for x in graph.output if x.type.tensor_type.elem_type in _FLOATS]
    labels = [x.name for x in graph.output if x.name not in scores and _widths(x) <= {0, 1}]
    named = [name for name in labels if name in ("label", "output_label")]
    logits = [name for name in scores if name == "logits"]
    names = [x.name for x in graph.output]
    if wanted is not None:
        by_position = {str(at): name for at, name in enumerate(names)}
        name = str(wanted) if wanted in names else by_position.get(str(wanted), "")
        if not name:
            raise InputError(f"{path} has no output {wanted!r}. It has {listing(names)}.")
        return ("", name) if name in labels else (zipped.get(name, name), "")
    if len(named or labels or logits or scores or names) > 1:
        raise InputError(
            f"{path} has the outputs {listing(names)}. Choose the one that holds its answers, as "
            f"in {argument('output', names[0])}."
        )
    name = "logits" if "logits" in scores else scores[0] if len(scores) == 1 else ""
    if not name and not labels:
        name = graph.output[0].name  # Scores that are whole numbers, as in a quantised model.
    return zipped.get(name, name), next(iter(named or labels), "")


def _widths(output: onnx.ValueInfoProto) -> set[int]:
    """The sizes that an output declares for one example. One that is left open is 0."""
    return {max(0, dim.dim_value) for dim in output.type.tensor_type.shape.dim[1:]}
