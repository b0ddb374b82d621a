"""Users' text: tidied for comparison, quoted in messages, and made safe to show."""

import codecs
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


# Control characters, direction overrides, line separators, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)

SPELL_OUT = "genbound.spell-out"
"""An error handler for `str.encode`, for a terminal or a file that lacks some characters."""

_SPELT = {
    **{"δ": "delta", "γ": "gamma", "σ": "sigma", "τ": "tau", "θ": "theta", "ε": "epsilon"},
    **{"−": "-", "–": "-", "×": "x", "·": "*", "≤": "<=", "≥": ">=", "√": "sqrt", "…": "..."},
}


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_SPELT.get(x) or ascii(x)[1:-1] for x in lacking), error.end


codecs.register_error(SPELL_OUT, _spell_out)


def printable(text: str) -> str:
    r"""Spell out every character that a terminal would obey, but keep line feeds.

    >>> print(printable("é\x1b[2J"))
    é\x1b[2J
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """As `printable`, with line feeds spelt out too, so that a name cannot forge a line."""
    return printable(text).replace("\n", "\\n")


def shorten(text: str, length: int) -> str:
    """Cut the middle out of a long name: both of its ends tell it from its neighbours."""
    if len(text) <= length:
        return text
    head = (length - 3) // 3
    return f"{text[:head]}...{text[head + 3 - length :]}"


def sentence(text: str) -> str:
    """End a clause with a full stop."""
    return text if text.endswith((".", "?", "!")) else f"{text}."
