"""A `transformers` pipeline, over sentences or pictures."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from genbound._base.errors import InputError
from genbound._base.text import listing
from genbound._data.rows import Rows, is_numeric, is_table, parts
from genbound._data.shaping import channels_last
from genbound._models.kinds.module import TorchModule
from genbound._models.model import Convert, UserModel


class Pipeline(UserModel):
    """Its answer is the label with the highest score."""

    answers_labels = numbers_its_classes = True

    def __init__(self, pipeline: Any, name: str) -> None:
        super().__init__(pipeline, getattr(pipeline.model, "name_or_path", "") or name)
        self._module = TorchModule(pipeline.model, name)
        self.classes = self._module.classes

    def conversions(self, rows: Rows) -> Sequence[Convert]:
        if getattr(self.source, "image_processor", None) is not None:
            return [] if is_table(rows) else [lambda x: list(map(_picture, x))]
        if not is_table(rows):
            return [] if any(map(is_numeric, parts(rows))) else [list]
        if list(rows.columns) == ["text", "text_pair"]:
            return [lambda table: table.to_dict("records")]
        text = [title for title, dtype in rows.dtypes.items() if dtype.kind not in "biuf"]
        if len(text) != 1:
            raise InputError(
                f"{self.name} reads one column of text, and the table has "
                f"{listing(map(str, text)) or 'none'}. Keep the one that it should read, or name a "
                "pair 'text' and 'text_pair'."
            )
        return [lambda table: table[text[0]].tolist()]

    def call(self, argument: Any) -> Any:
        return self.source(argument)

    def running(self) -> AbstractContextManager[object]:
        return self._module.running()


def _picture(row: Any) -> Any:
    """Pixels as a picture. A path or a picture stays as it is."""
    from PIL import Image

    if not is_numeric(row):
        return row
    pixels = row.transpose(1, 2, 0) if row.ndim == 3 and not channels_last(row.shape) else row
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
