"""From whatever the user calls a model to its kind. Without `trust`, no code in a file runs."""

import importlib
import json
import os
import sys
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from genbound._base.errors import InputError, argument, reraise, summary
from genbound._base.files import PathLike, existing
from genbound._base.options import Options
from genbound._base.text import listing
from genbound._models.kinds.booster import BOOSTERS, Booster
from genbound._models.kinds.estimator import Estimator
from genbound._models.kinds.function import Function
from genbound._models.kinds.keras_model import KerasModel
from genbound._models.model import Shape, UserModel, library

_TASKS = {
    "ForSequenceClassification": ("text-classification", "tokenizer", "AutoTokenizer"),
    "ForImageClassification": ("image-classification", "image_processor", "AutoImageProcessor"),
}
_PREPROCESSORS = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json")


def load_xgboost(path: Path) -> Any:
    """The estimator that saved the file, or else a booster. Only the former stops early."""
    with reraise(f"Cannot read {path}"):
        content = bytearray(path.read_bytes())
    if b"learner" not in content[:1000]:
        raise InputError(f"{path} is not an XGBoost model, as model.save_model() writes it.")
    if not content.rstrip().endswith(b"}"):  # XGBoost would read past the end.
        raise InputError(f"{path} is cut short.")
    xgboost = _library("xgboost", path)
    with reraise(f"Cannot read {path}, which may be cut short"):
        booster = xgboost.Booster(model_file=content)
        kind = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
        if kind not in ("classifier", "regressor"):
            return booster
        estimator = xgboost.XGBClassifier() if kind == "classifier" else xgboost.XGBRegressor()
        estimator.load_model(content)
        return estimator


def load_lightgbm(path: Path) -> Any:
    """A booster. The file does not keep an estimator's labels."""
    with reraise(f"{path} is not a LightGBM model"):
        text = path.read_text("utf-8-sig")
    if not text.startswith("tree\n"):
        raise InputError(f"{path} is not a LightGBM model, as booster.save_model() writes it.")
    if "\nend of parameters\n" not in text:  # LightGBM would end the process, not raise an error.
        raise InputError(f"{path} is cut short.")
    lightgbm = _library("lightgbm", path)
    with reraise(f"Cannot read {path}"):
        return lightgbm.Booster(model_str=text)


def load_keras(path: Path) -> Any:
    """A whole Keras model. Its layers may hold code, so the caller must have been given trust."""
    if path.name.lower().endswith(".weights.h5"):
        raise InputError(f"{path} holds weights alone. Save the model with model.save('m.keras').")
    keras = _library("keras", path, " To run it on PyTorch, set KERAS_BACKEND=torch.")
    with reraise(f"Keras cannot read {path}"):
        return keras.saving.load_model(str(path), compile=False, safe_mode=False)


def load_transformers(folder: Path, trust: bool) -> Any:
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
    source = {"pretrained_model_name_or_path": str(folder)}
    source_options: dict[str, Any] = source | {"local_files_only": True, "trust_remote_code": trust}
    with reraise(f"transformers cannot read {folder}"):
        architectures = (
            transformers.AutoConfig.from_pretrained(**source_options).architectures or []
        )
        head = next((h for h in _TASKS if any(a.endswith(h) for a in architectures)), None)
        if head is None:
            raise InputError(
                f"{folder} holds {listing(architectures) or 'a model'}, which has no head that "
                "classifies texts or images."
            )
        auto = getattr(transformers, f"AutoModel{head}")
        model, report = auto.from_pretrained(**source_options, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):  # They would be drawn at random.
            raise InputError(f"{folder} lacks the weights {listing(missing, 4)}.")
        if not any((folder / name).exists() for name in _PREPROCESSORS):
            return model
        task, keyword, loader = _TASKS[head]
        preprocessor = getattr(transformers, loader).from_pretrained(**source_options)
        return transformers.pipeline(task, model=model, device="cpu", **{keyword: preprocessor})


def _library(name: str, path: Path, hint: str = "") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"{path} needs {name}, which cannot be imported: {summary(error)}. Install it with "
            f"'pip install {name}'.{hint}"
        ) from error


_WEIGHTS = (".safetensors", ".pt", ".pth", ".th", ".ckpt", ".bin", ".npz")
_PICKLES = (".pkl", ".pickle", ".joblib")
SUFFIXES = (".onnx", ".skops", *_WEIGHTS, ".pt2", *_PICKLES)
"""Those that mark a model among the other files of a folder."""
_BY_LIBRARY = {
    ".json": load_xgboost,
    ".ubj": load_xgboost,
    ".txt": load_lightgbm,
    ".keras": load_keras,
    ".h5": load_keras,
    ".hdf5": load_keras,
}
# Every fitted MLPClassifier keeps one of these, which hold arrays and nothing else.
_MLP_STATE = [
    f"sklearn.neural_network._stochastic_optimizers.{x}Optimizer" for x in ("Adam", "SGD")
]


def load_model(file: PathLike, trust: bool, output: str | int | None = None) -> tuple[Any, str]:
    """What the file holds, and the name to call it by."""
    path = existing(file)
    if path.is_dir():
        return load_transformers(path, trust), path.resolve().name
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name the model's file.")
    suffix = path.suffix.lower()
    if suffix in _BY_LIBRARY:
        if _BY_LIBRARY[suffix] is load_keras:
            _require_trust(path, trust, "a Keras file")
        return _BY_LIBRARY[suffix](path), path.name
    if suffix not in (*SUFFIXES, ".tar"):  # As in model_best.pth.tar.
        raise InputError(
            f"{path} is not named as a model's file that genbound reads: {', '.join(SUFFIXES)}, "
            ".pth.tar, Keras's .keras or .h5, XGBoost's .json or .ubj, or LightGBM's .txt. Export "
            "the model to ONNX, or pass it as a function in Python."
        )
    if suffix == ".onnx":
        from genbound._models.kinds.onnx_model import OnnxModel

        return OnnxModel(path, output), path.name
    if suffix == ".pt2":
        return _read_program(path, trust), path.name
    return _load(path, suffix, trust), path.name


def _require_trust(path: Path, trust: bool, what: str) -> None:
    if not trust:
        raise InputError(
            f"{path} is {what}, which can run code when loaded. If you trust it, pass "
            f"{argument('trust', True)}."
        )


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


def _load(path: Path, suffix: str, trust: bool) -> Any:
    with reraise(f"Cannot read {path}, which may be cut short"):
        if suffix == ".skops":
            skops = _skops()
            unknown = skops.get_untrusted_types(file=path)
            if foreign := [name for name in unknown if name not in _MLP_STATE]:
                _require_trust(path, trust, f"built of {', '.join(foreign[:4])}")
            return skops.load(path, trusted=unknown)
        if suffix in _PICKLES:
            import joblib

            _require_trust(path, trust, "a pickle")
            return joblib.load(path)
        import torch

        from genbound._models.torch.weights import load_weights

        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                scripted = any(name.endswith("/constants.pkl") for name in archive.namelist())
            if scripted:
                _require_trust(path, trust, "TorchScript")
                with warnings.catch_warnings(action="ignore"):
                    return torch.jit.load(path, map_location="cpu")
        return load_weights(path, trust)


def _read_program(path: Path, trust: bool) -> Any:
    """A `torch.export` program, which records its input and may fix its batch size."""
    _require_trust(path, trust, "an exported program")
    import torch

    from genbound._models.kinds.module import TorchModule

    with reraise(f"Cannot read {path}, which may be cut short"):
        program = torch.export.load(path)
        (example,), _ = program.example_inputs
        module = program.module()
    for part in module.modules():
        part.training = False  # The mode is fixed in the graph, and `eval()` refuses to run.
    model = TorchModule(module, path.name, batch=len(example))
    model.input_shape = tuple(example.shape[1:])
    return model


def open_model(
    source: Any, options: Options, shapes: Sequence[Shape], *, like: Any = None
) -> UserModel:
    """Open a path or an object, without calling it.

    `shapes` are those that one example might have, for weights whose architecture depends on it.
    `like` is a module whose architecture bare weights have, if the options name none.
    """
    name = getattr(source, "__name__", type(source).__name__)
    if isinstance(source, str | os.PathLike):
        source, name = load_model(source, options.get("trust", False), options.get("output"))
    elif isinstance(source, UserModel):
        return source
    if isinstance(source, Mapping | list):
        from genbound._models.torch.weights import read_weights

        return read_weights(source, name, shapes, options, like)
    if options.get("weights") is not None:
        raise InputError(f"{name} is no checkpoint, so leave out {argument('weights')}.")
    if isinstance(source, UserModel):
        return source
    if name == "predict" and hasattr(getattr(source, "__self__", None), "classes_"):
        source = source.__self__  # The estimator knows its columns and categories.
    libraries, torch = library(source), sys.modules.get("torch")
    if {"keras", "tf_keras"} & libraries and hasattr(source, "predict_on_batch"):
        return KerasModel(source, name)
    if torch is not None and isinstance(source, torch.nn.Module):
        from genbound._models.kinds.module import TorchModule

        return TorchModule(source, name)
    if "transformers" in libraries and hasattr(source, "postprocess"):
        from genbound._models.kinds.pipeline import Pipeline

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
