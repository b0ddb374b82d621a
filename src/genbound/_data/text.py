"""Names as people type them, and lists of them in messages."""

import re
import unicodedata
from collections.abc import Iterable


def tidy(text: str) -> str:
    """Text with composed accents, and single plain spaces between its words only."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def fold(name: str) -> str:
    """A name without its letter case, spaces, underscores and hyphens."""
    return re.sub(r"[ _-]", "", tidy(name).casefold())


def quote(text: str) -> str:
    """A user's text, shortened and with control characters escaped."""
    return repr(text if len(text) <= 60 else text[:60] + "…")


def listing(items: Iterable[str], most: int = 12) -> str:
    """The first few items, quoted, and how many more there are."""
    items = list(items)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(quote, items[:most])) + more
