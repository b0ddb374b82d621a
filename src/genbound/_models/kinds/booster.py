"""The boosters of XGBoost and LightGBM, and the categories that they record."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from genbound._base.errors import InputError
from genbound._base.text import listing
from genbound._data.rows import Rows, is_table
from genbound._models.model import Categories, Known, Path, UserModel, library

BOOSTERS = {"xgboost", "lightgbm"}
_PROBABILITIES = ("binary:logistic", "reg:logistic", "binary:hinge", "binary", "cross_entropy")


class Booster(UserModel):
    """A booster without scikit-learn's interface. Its objective says what its output is."""

    whole_chunks = True

    def __init__(self, booster: Any, name: str) -> None:
        super().__init__(booster, name)
        self.is_xgboost = "xgboost" in library(booster)
        if self.is_xgboost:
            learner = json.loads(booster.save_config())["learner"]
            self.objective = learner["objective"]["name"]
            self.columns = real_names(booster.feature_names or ())
            self.input_shape = (booster.num_features(),)
            self.outputs = int(learner["learner_model_param"]["num_class"])
        else:
            self.objective = booster.dump_model(num_iteration=1).get("objective", "").split(" ")[0]
            self.columns = real_names(booster.feature_name())
            self.input_shape = (booster.num_feature(),)
        self.answers_labels = self.answers_positions = self.objective == "multi:softmax"
        if self.objective not in ("", "custom"):
            self.one_output = "logit" if self.objective == "binary:logitraw" else "no logit"

    def categories(self, table: Rows) -> Categories:
        return booster_categories(self.source, table)

    def call(self, argument: Any) -> Any:
        if not self.is_xgboost:
            return self.source.predict(argument)
        matrix = sys.modules["xgboost"].DMatrix(argument, enable_categorical=True)
        named = is_table(argument) and self.columns is not None
        return self.source.predict(matrix, validate_features=named)

    def class_count(self, argument: Any) -> int | None:
        return self.outputs if self.answers_labels else None

    def proven_threshold(self, argument: Any, output: Path) -> float | None:
        if self.one_output == "logit":
            return 0.0
        return 0.5 if self.objective in _PROBABILITIES else None


def real_names(names: Sequence[Any]) -> tuple[str, ...] | None:
    """Column names, unless they are those that LightGBM makes up for an array."""
    texts = tuple(map(str, names))
    return None if all(re.fullmatch(r"Column_\d+", text) for text in texts) else texts


def booster_categories(model: Any, table: Any) -> Categories:
    """The categories that a booster or its estimator records, by the column's position."""
    typed = [at for at, dtype in enumerate(table.dtypes) if dtype == "category"]
    text = [at for at, dtype in enumerate(table.dtypes) if dtype.kind not in "biuf"]
    if "xgboost" in library(model):
        booster = model.get_booster() if hasattr(model, "get_booster") else model
        kinds = booster.feature_types or ()
        wanted = [at for at, kind in enumerate(kinds) if kind == "c"]
        if not wanted or len(kinds) != table.shape[1]:
            return {}
        if hasattr(booster, "get_categories") and not booster.get_categories().empty():
            stored = booster.get_categories(export_to_arrow=True).to_arrow()
            return {at: Known(stored[at][1].to_pandas(), typed=True) for at in wanted}
        # Without recorded categories, only the frame's own types say which code a value has.
        lost = [at for at in wanted if at not in typed and (booster.feature_names or at in text)]
    else:
        booster = getattr(model, "booster_", model)
        stored = booster.pandas_categorical or []
        keys = ("categorical_column", "categorical_feature")
        declared = [at for key in keys for at in booster.params.get(key) or ()]
        numbered = [at for at in declared if isinstance(at, int) and at < table.shape[1]]
        # LightGBM records the categories in order, but not the columns of ordered categories.
        for found in (typed, text, sorted({*text, *numbered})):
            if len(found) == len(stored) and set(text) <= set(found):
                return {at: Known(x, typed=True) for at, x in zip(found, stored, strict=True)}
        if booster.pandas_categorical is None and text == typed:
            return {}
        lost = [at for at in text if at not in typed and not stored]
        lost = lost or [at for at in range(table.shape[1]) if at not in text] or text
    if lost:
        raise InputError(
            "The booster was trained with categories, and does not record what they are for the "
            f"columns {listing(str(table.columns[at]) for at in lost)}. Pass a frame with the "
            "categorical types that it was trained on."
        )
    return {}
