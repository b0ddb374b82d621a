"""A Keras model, on any backend."""

from typing import Any

from genbound._data.rows import Rows, is_table
from genbound._models.model import Path, UserModel, copied


class KerasModel(UserModel):
    """Its answers are those of `predict`, a batch at a time."""

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        shape = getattr(model, "input_shape", None)
        if isinstance(shape, tuple) and shape[1:] and all(isinstance(x, int) for x in shape[1:]):
            self.input_shape = shape[1:]
        elif isinstance(shape, dict) and len(shape) > 1:
            self.columns = tuple(shape)

    def table_forms(self, table: Rows) -> tuple[bool, ...]:
        return (len(getattr(self.source, "inputs", None) or ()) < 2,)

    def convert(self, rows: Rows) -> Any:
        if is_table(rows):
            return {title: rows[[title]].to_numpy() for title in rows.columns}
        return list(copied(rows)) if isinstance(rows, tuple) else copied(rows)

    def call(self, argument: Any) -> Any:
        return self.source.predict_on_batch(argument)

    def proven_threshold(self, argument: Any, output: Path) -> float | None:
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
