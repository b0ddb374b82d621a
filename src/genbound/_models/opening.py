"""From whatever the user calls a model to its kind. Without `trust`, no code in a file runs.

The kinds that need few lines are here too: a function, a Keras model and a `transformers` pipeline.
"""

import importlib
import json
import os
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument, reraise, summary
from genbound._base.files import PathLike, existing
from genbound._base.notes import doubt, vouched
from genbound._base.options import Options
from genbound._base.text import listing
from genbound._data.examples import Shape
from genbound._data.labels import Array
from genbound._data.rows import Rows, is_numeric, is_table, parts
from genbound._models.estimator import BOOSTERS, Booster, Estimator
from genbound._models.model import UserModel, copied, library, select

_WEIGHTS = (".safetensors", ".pt", ".pth", ".th", ".ckpt", ".bin", ".npz")
_PICKLES = (".pkl", ".pickle", ".joblib")
SUFFIXES = (".onnx", ".skops", *_WEIGHTS, ".pt2", *_PICKLES)
"""Those that mark a model among the other files of a folder."""
_TASKS = {
    "ForSequenceClassification": ("text-classification", "tokenizer", "AutoTokenizer"),
    "ForImageClassification": ("image-classification", "image_processor", "AutoImageProcessor"),
}
_PREPROCESSORS = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json")
# Every fitted MLPClassifier keeps one of these, which hold arrays and nothing else.
_MLP_STATE = [
    f"sklearn.neural_network._stochastic_optimizers.{x}Optimizer" for x in ("Adam", "SGD")
]


def open_model(
    source: Any, options: Options, shapes: Sequence[Shape], *, like: Any = None
) -> UserModel:
    """Open a path or an object, without calling it.

    `shapes` are those that one example might have, for weights whose architecture depends on it.
    `like` is a module whose architecture bare weights have, if the options name none.
    """
    name = getattr(source, "__name__", type(source).__name__)
    if isinstance(source, UserModel):
        return source
    if isinstance(source, str | os.PathLike):
        source, name = load_model(source, options.get("trust", False), options.get("output"))
    if isinstance(source, Mapping | list):
        from genbound._models.torch.weights import read_weights

        return read_weights(source, name, shapes, options, like)
    if options.get("weights") is not None:
        raise InputError(f"{name} is no checkpoint, so leave out {argument('weights')}.")
    if isinstance(source, UserModel):
        return source
    if name == "predict" and hasattr(getattr(source, "__self__", None), "classes_"):
        source = source.__self__  # The estimator knows its columns and categories.
    libraries = library(source)
    if {"keras", "tf_keras"} & libraries and hasattr(source, "predict_on_batch"):
        return KerasModel(source, name)
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from genbound._models.torch.module import TorchModule

        return TorchModule(source, name)
    if "transformers" in libraries and hasattr(source, "postprocess"):
        return Pipeline(source, name)
    if any(cls.__name__ == "Trainer" for cls in type(source).__mro__):
        raise InputError(f"{name} is a trainer. Give the model that it has trained.")
    if BOOSTERS & libraries and not hasattr(source, "fit"):
        return Booster(source, name)
    if isinstance(source, type):
        raise InputError(f"{name} is a class. Give a trained instance of it.")
    if hasattr(source, "predict") and (hasattr(source, "fit") or not callable(source)):
        return Estimator(source, name)
    if callable(source):
        return Function(source, name)
    raise InputError(
        f"{name} is not a model. Give a module, an estimator with predict, a function or a path."
    )


def load_model(file: PathLike, trust: bool, output: str | int | None = None) -> tuple[Any, str]:
    """What the file holds, and the name to call it by."""
    path = existing(file)
    if path.is_dir():
        return _load_transformers(path, trust), path.resolve().name
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name the model's file.")
    if path.suffix.lower() == ".onnx":
        from genbound._models.onnx_model import OnnxModel

        return OnnxModel(path, output), path.name
    with reraise(f"Cannot read {path}, which may be cut short"):
        return _load(path, path.suffix.lower(), trust), path.name


def _load(path: Path, suffix: str, trust: bool) -> Any:
    def require_trust(what: str) -> None:
        if not trust:
            raise InputError(
                f"{path} is {what}, which can run code when loaded. If you trust it, pass "
                f"{argument('trust', True)}."
            )

    if suffix in (".json", ".ubj"):
        return _load_xgboost(path)
    if suffix == ".txt":
        return _load_lightgbm(path)
    if suffix in (".keras", ".h5", ".hdf5"):
        require_trust("a Keras file")
        if path.name.lower().endswith(".weights.h5"):
            raise InputError(f"{path} holds weights alone. Save it with model.save('m.keras').")
        keras = _library("keras", path, " To run it on PyTorch, set KERAS_BACKEND=torch.")
        return keras.saving.load_model(str(path), compile=False, safe_mode=False)
    if suffix == ".skops":
        unknown = _skops().get_untrusted_types(file=path)
        if foreign := [name for name in unknown if name not in _MLP_STATE]:
            require_trust(f"built of {', '.join(foreign[:4])}")
        return _skops().load(path, trusted=unknown)
    if suffix in _PICKLES:
        require_trust("a pickle")
        return _library("joblib", path).load(path)
    if suffix not in (*SUFFIXES, ".tar"):  # As in model_best.pth.tar.
        raise InputError(
            f"{path} is not named as a model's file that genbound reads: {', '.join(SUFFIXES)}, "
            ".pth.tar, Keras's .keras or .h5, XGBoost's .json or .ubj, or LightGBM's .txt. Export "
            "the model to ONNX, or pass it as a function in Python."
        )
    import torch

    from genbound._models.torch.weights import load_program, load_weights

    if suffix == ".pt2":
        require_trust("an exported program")
        return load_program(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                require_trust("TorchScript")
                return torch.jit.load(path, map_location="cpu")
    return load_weights(path, trust)


def _load_xgboost(path: Path) -> Any:
    """The estimator that saved the file, or else a booster. Only the former stops early."""
    content = bytearray(path.read_bytes())
    if b"learner" not in content[:1000]:
        raise InputError(f"{path} is not an XGBoost model, as model.save_model() writes it.")
    if not content.rstrip().endswith(b"}"):  # XGBoost would read past the end.
        raise InputError(f"{path} is cut short.")
    xgboost = _library("xgboost", path)
    booster = xgboost.Booster(model_file=content)
    kind = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    if kind not in ("classifier", "regressor"):
        return booster
    estimator = xgboost.XGBClassifier() if kind == "classifier" else xgboost.XGBRegressor()
    estimator.load_model(content)
    return estimator


def _load_lightgbm(path: Path) -> Any:
    """A booster. The file does not keep an estimator's labels."""
    text = path.read_text("utf-8-sig")
    if not text.startswith("tree\n"):
        raise InputError(f"{path} is not a LightGBM model, as booster.save_model() writes it.")
    if "\nend of parameters\n" not in text:  # LightGBM would end the process, not raise an error.
        raise InputError(f"{path} is cut short.")
    return _library("lightgbm", path).Booster(model_str=text)


def _load_transformers(folder: Path, trust: bool) -> Any:
    """What `save_pretrained` wrote: a pipeline, or without a tokenizer or the like, the module."""
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{folder} holds a LoRA adapter, or another kind. Merge the adapter into its base "
            "model, as with merge_and_unload(), and save that."
        )
    if not (folder / "config.json").is_file():
        raise InputError(
            f"{folder} is a folder without config.json, so not one that transformers saved. Name "
            "the model's file."
        )
    transformers = _library("transformers", folder)

    def load(loader: str, **keywords: Any) -> Any:
        keywords |= {"local_files_only": True, "trust_remote_code": trust}
        return getattr(transformers, loader).from_pretrained(str(folder), **keywords)

    with reraise(f"transformers cannot read {folder}"):
        architectures = load("AutoConfig").architectures or []
        head = next((h for h in _TASKS if any(a.endswith(h) for a in architectures)), None)
        if head is None:
            raise InputError(
                f"{folder} holds {listing(architectures) or 'a model'}, which has no head that "
                "classifies texts or images."
            )
        model, report = load(f"AutoModel{head}", output_loading_info=True)
        if missing := sorted(report["missing_keys"]):  # They would be drawn at random.
            raise InputError(f"{folder} lacks the weights {listing(missing, 4)}.")
        if not any((folder / name).exists() for name in _PREPROCESSORS):
            return model
        task, keyword, loader = _TASKS[head]
        return transformers.pipeline(task, model=model, device="cpu", **{keyword: load(loader)})


def _library(name: str, path: Path, hint: str = "") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"{path} needs {name}, which cannot be imported: {summary(error)}. Install it with "
            f"'pip install {name}'.{hint}"
        ) from error


def _skops() -> Any:
    """`skops.io`. Its import walks all of scikit-learn, where one unneeded package loads torch."""
    adapter = "sklearn.externals.array_api_compat.torch"
    modules: dict[str, Any] = sys.modules
    modules.setdefault(adapter, None)  # Importing it now fails, which the walk passes over.
    try:
        import skops.io
    finally:
        if modules[adapter] is None:
            del modules[adapter]
    return skops.io


class Function(UserModel):
    """Any function from a batch to scores or labels."""

    like_function = True

    def call(self, argument: Any) -> Any:
        torch = sys.modules.get("torch")
        with nullcontext() if torch is None else torch.no_grad():
            return self.source(argument)

    def proven_threshold(self, argument: Any, output: tuple[Any, ...]) -> float | None:
        if "torch" not in sys.modules:
            return None
        from genbound._models.torch.module import threshold_of

        return threshold_of(lambda: select(self.call(argument), output))


class KerasModel(UserModel):
    """A Keras model on any backend. Its answers are those of `predict`, a batch at a time."""

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        shape = getattr(model, "input_shape", None)
        if isinstance(shape, tuple) and shape[1:] and all(isinstance(x, int) for x in shape[1:]):
            self.input_shape = shape[1:]
        elif isinstance(shape, dict) and len(shape) > 1:
            self.columns = tuple(shape)

    def takes_array(self, table: Rows) -> bool:
        return len(getattr(self.source, "inputs", None) or ()) < 2

    def convert(self, rows: Rows) -> Any:
        if is_table(rows):
            return {title: rows[[title]].to_numpy() for title in rows.columns}
        return list(copied(rows)) if isinstance(rows, tuple) else copied(rows)

    def call(self, argument: Any) -> Any:
        return self.source.predict_on_batch(argument)

    def proven_threshold(self, argument: Any, output: tuple[Any, ...]) -> float | None:
        outputs = list(getattr(self.source, "outputs", None) or ())
        if len(outputs) != 1:
            return None
        last = outputs[0]._keras_history.operation
        activation = getattr(last, "activation", None)
        activation = getattr(activation, "activation", activation)  # It may be a layer.
        kind, function = type(last).__name__, getattr(activation, "__name__", "")
        if kind in ("Dense", "Activation") and function == "sigmoid":
            return 0.5
        return 0.0 if (kind, function) == ("Dense", "linear") else None


class Pipeline(UserModel):
    """A `transformers` pipeline over sentences or pictures, with a score for each label."""

    numbers_its_classes = True

    def __init__(self, pipeline: Any, name: str) -> None:
        from genbound._models.torch.module import TorchModule

        super().__init__(pipeline, getattr(pipeline.model, "name_or_path", "") or name)
        self._module = TorchModule(pipeline.model, name)
        self._config = pipeline.model.config
        self.classes = self._module.classes
        self.turns_photographs = getattr(pipeline, "image_processor", None) is not None

    def convert(self, rows: Rows) -> Any:
        if self.turns_photographs:
            from genbound._models.torch.backbones import as_picture

            return [as_picture(row, None) if is_numeric(row) else row for row in rows]
        if not is_table(rows):
            if isinstance(rows, dict) or any(map(is_numeric, parts(rows))):
                raise InputError(f"{self.name} is a pipeline, which reads text and not token ids.")
            return list(rows)
        if list(rows.columns) == ["text", "text_pair"]:
            return rows.to_dict("records")
        text = [title for title, dtype in rows.dtypes.items() if dtype.kind not in "biuf"]
        if len(text) != 1:
            raise InputError(
                f"{self.name} reads one column of text, and the table has "
                f"{listing(map(str, text)) or 'none'}. Leave out the others with "
                f"{argument('drop')}, or name a pair of columns 'text' and 'text_pair'."
            )
        return rows[text[0]].tolist()

    def call(self, rows: Any) -> Array:
        labels = self._config.num_labels
        try:
            found = self.source(rows, top_k=labels)
        except Exception as error:
            if not (limit := self._exceeded_limit(rows)):
                raise
            if not vouched("truncated-texts"):
                raise ValueError(
                    f"a text is too long for the {limit:,} tokens that the model takes. If you "
                    f"truncate such texts in use, pass {argument('assume', 'truncated-texts')}"
                ) from error
            doubt(
                "truncated-texts", f"Texts of more than {limit:,} tokens were cut to that length."
            )
            found = self.source(rows, top_k=labels, truncation=True, max_length=limit)
        scores = np.zeros((len(found), labels))
        for row, items in zip(scores, found, strict=True):
            row[[int(item["label"]) for item in items]] = [item["score"] for item in items]
        return scores

    @contextmanager
    def running(self) -> Iterator[None]:
        """Two outputs may share a name, as ImageNet's two cranes do, so they go by number."""
        names = self._config.id2label
        self._config.id2label = {position: str(position) for position in names}
        try:
            with self._module.running():
                yield
        finally:
            self._config.id2label = names

    def _exceeded_limit(self, texts: list[Any]) -> int | None:
        """The most tokens that the model takes, if one of the texts has more."""
        if self.turns_photographs:
            return None
        tokenizer = self.source.tokenizer
        positions = getattr(self._config, "max_position_embeddings", None) or np.inf
        limit = int(min(tokenizer.model_max_length, positions))
        keywords = (text if isinstance(text, dict) else {"text": text} for text in texts)
        too_long = any(len(tokenizer(**x, verbose=False)["input_ids"]) > limit for x in keywords)
        return limit if too_long else None
