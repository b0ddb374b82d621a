"""A number, or a question: the notes beside a result, and the refusals that come in its place.

A check that finds evidence against an assumption calls `doubt`, and code that would have to guess
calls `ask`. Neither raises at once, so that the user hears every question in one message. `settle`
raises them, and is called before any long work.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from genbound._base.errors import InputError, argument


@dataclass(frozen=True)
class Note:
    """A warning or an assumption. Only `code` is stable; `message` is for people."""

    code: str
    message: str

    def __post_init__(self) -> None:
        # A result is meant to be shared, so its notes name a file without the user's folders.
        call = _CALL.get()
        for path in sorted(call.paths, key=lambda x: -len(x.parts)) if call else ():
            object.__setattr__(self, "message", self.message.replace(str(path), path.name))


@dataclass
class _Call:
    assume: tuple[str, ...]
    evidence: list[Note] | None
    """While a stored result is recomputed, evidence is collected here and refuses nothing."""
    paths: set[Path] = field(default_factory=set)
    questions: list[str] = field(default_factory=list)
    assumed: list[Note] = field(default_factory=list)


_CALL: ContextVar[_Call | None] = ContextVar("call", default=None)


def doubt(code: str, evidence: str, remedy: str = "") -> None:
    """Refuse because of evidence against an assumption, unless the user assumes `code`.

    `evidence` is stored with a result that assumes it, so it must quote no cell of the user's.
    `remedy` is only shown in the refusal.
    """
    call, note = _CALL.get(), Note(code, evidence)
    if call is not None and code in call.assume:
        call.assumed.append(note)
    elif call is not None and call.evidence is not None:
        call.evidence.append(note)
    else:
        override = f"If you know that this is no fault, pass {argument('assume', code)}."
        ask(" ".join(filter(None, (evidence, remedy, override))))


def ask(question: str) -> None:
    """Refuse at the next `settle`, and let the checks go on until then."""
    if (call := _CALL.get()) is None:
        raise InputError(question)
    call.questions.append(question)


def settle() -> None:
    """Raise all the open questions as one error."""
    if (call := _CALL.get()) is not None and call.questions:
        questions, call.questions = list(dict.fromkeys(call.questions)), []
        if len(questions) == 1:
            raise InputError(questions[0])
        listed = "".join(f"\n{at}. {text}" for at, text in enumerate(questions, 1))
        raise InputError(f"There are {len(questions)} things to settle first:{listed}")


def keep_private(path: Path) -> None:
    """From now on, the notes of this call name `path` without its folders."""
    if (call := _CALL.get()) is not None and len(path.parts) > 1:
        call.paths.add(path)


def vouched(code: str) -> bool:
    """Whether the user assumes `code`."""
    call = _CALL.get()
    return call is not None and code in call.assume


def assumed() -> tuple[Note, ...]:
    """Settle the open questions, and list what the user assumed, for the result to store."""
    settle()
    if (call := _CALL.get()) is None:
        return ()
    used = {note.code for note in call.assumed}
    unused = [
        Note(code, "genbound saw nothing that called for this assumption.")
        for code in call.assume
        if code not in used
    ]
    return tuple(dict.fromkeys([*call.assumed, *unused]))


@contextmanager
def asking(assume: str | Iterable[str] | None = None) -> Iterator[None]:
    """One call of a public function. A call inside another shares that one's assumptions."""
    outer = _CALL.get() or _Call((), None)
    call = _Call(
        tuple(dict.fromkeys([*outer.assume, *_codes(assume)])), outer.evidence, outer.paths
    )
    token = _CALL.set(call)
    try:
        try:
            yield
        except InputError as error:
            if not call.questions:
                raise
            call.questions.append(str(error))
        settle()
        outer.assumed += call.assumed
    finally:
        _CALL.reset(token)


@contextmanager
def recomputing() -> Iterator[list[Note]]:
    """For `verify`: evidence that the stored result does not assume is listed, and not refused."""
    evidence: list[Note] = []
    token = _CALL.set(_Call((), evidence))
    try:
        yield evidence
        settle()
    finally:
        _CALL.reset(token)


def _codes(assume: Any) -> list[str]:
    many = isinstance(assume, list | tuple | set)
    items = [] if assume is None else assume if many else [assume]
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{argument('assume')} takes codes such as 'copied-rows', not {assume!r}.")
    return [code.strip() for item in items for code in item.split(",") if code.strip()]
