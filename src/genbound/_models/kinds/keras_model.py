"""A Keras model, on any backend."""

from collections.abc import Sequence
from typing import Any

from genbound._data.rows import Rows, is_table
from genbound._models.kinds.function import copied
from genbound._models.model import Convert, Path, UserModel

_THRESHOLDS = {"linear": 0.0, "sigmoid": 0.5}


class KerasModel(UserModel):
    """Its answers are those of `predict`, a batch at a time."""

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        shape = getattr(model, "input_shape", None)
        if isinstance(shape, tuple) and shape[1:] and all(isinstance(x, int) for x in shape[1:]):
            self.input_shape = shape[1:]

    def conversions(self, rows: Rows) -> Sequence[Convert]:
        if is_table(rows):
            several = len(getattr(self.source, "inputs", ())) > 1
            return [lambda x: {k: x[[k]].to_numpy() for k in x.columns}] if several else []
        return [lambda x: list(copied(x))] if isinstance(rows, tuple) else [copied]

    def call(self, argument: Any) -> Any:
        return self.source.predict_on_batch(argument)

    def proven_threshold(self, argument: Any, output: Path) -> float | None:
        outputs = list(getattr(self.source, "outputs", None) or ())
        if len(outputs) != 1:
            return None
        last = outputs[0]._keras_history.operation
        if type(last).__name__ not in ("Dense", "Activation"):
            return None
        activation = last.activation.__name__
        affine = type(last).__name__ == "Dense"
        return _THRESHOLDS.get(activation) if affine or activation == "sigmoid" else None
