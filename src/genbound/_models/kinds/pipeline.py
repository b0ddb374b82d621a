"""A `transformers` pipeline, over sentences or pictures."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._base.notes import doubt, vouched
from genbound._base.text import listing
from genbound._data.labels import Array
from genbound._data.rows import Rows, is_numeric, is_table, parts
from genbound._data.shaping import channels_last
from genbound._models.kinds.module import TorchModule
from genbound._models.model import UserModel


class Pipeline(UserModel):
    """It gives a score for each of its labels."""

    numbers_its_classes = True

    def __init__(self, pipeline: Any, name: str) -> None:
        super().__init__(pipeline, getattr(pipeline.model, "name_or_path", "") or name)
        self._module = TorchModule(pipeline.model, name)
        self._config = pipeline.model.config
        self.classes = self._module.classes
        self.turns_photographs = getattr(pipeline, "image_processor", None) is not None

    def convert(self, rows: Rows) -> Any:
        if self.turns_photographs:
            return list(map(_picture, rows))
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

    def call(self, argument: Any) -> Array:
        try:
            found = self.source(argument, top_k=self._config.num_labels)
        except Exception:
            if not (limit := self._exceeded_limit(argument)):
                raise
            found = self._truncated(argument, limit)
        scores = np.zeros((len(found), self._config.num_labels))
        for row, items in zip(scores, found, strict=True):
            row[[int(item["label"]) for item in items]] = [item["score"] for item in items]
        return scores

    def running(self) -> AbstractContextManager[object]:
        return self._numbered_labels()

    @contextmanager
    def _numbered_labels(self) -> Iterator[None]:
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

    def _truncated(self, texts: list[Any], limit: int) -> Any:
        if not vouched("truncated-texts"):
            raise ValueError(
                f"a text is too long for the {limit:,} tokens that the model takes. If you "
                f"truncate such texts in use, pass {argument('assume', 'truncated-texts')}"
            )
        doubt("truncated-texts", f"Texts of more than {limit:,} tokens were cut to that length.")
        return self.source(texts, top_k=self._config.num_labels, truncation=True, max_length=limit)


def _picture(row: Any) -> Any:
    """Pixels as a picture. A path or a picture stays as it is."""
    from PIL import Image

    if not is_numeric(row):
        return row
    pixels = row.transpose(1, 2, 0) if row.ndim == 3 and not channels_last(row.shape) else row
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
