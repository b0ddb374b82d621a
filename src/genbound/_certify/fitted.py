"""Finding what has already seen data among an estimator's settings, or behind a function."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

_DEEPEST = 12
"""How far to look inside any one estimator's settings. Estimators may nest to any depth."""
_MOST_SETTINGS = 16


def fitted_part(value: Any, name: str) -> str | None:
    """The path of the first thing in `value` that has been fitted, or holds weights or data."""
    return next(_fitted_parts(value, name, set(), 0, False), None)


def _fitted_parts(value: Any, path: str, seen: set[int], depth: int, read: bool) -> Iterator[str]:
    """`read` says that a function reads the value. There, a table of numbers is no setting."""
    if id(value) in seen or depth > _DEEPEST or inspect.isclass(value) or inspect.ismodule(value):
        return
    seen.add(id(value))
    if _is_fitted(value, path) or (read and _is_lookup(value)):
        yield path
        return
    read = read or inspect.isroutine(value) or isinstance(value, functools.partial)
    for key, part in list(_parts(value)):
        below = 0 if hasattr(part, "get_params") and hasattr(part, "fit") else depth + 1
        yield from _fitted_parts(part, f"{path}.{key}", seen, below, read or key == "kw_args")


def _is_lookup(value: Any) -> bool:
    """Whether it has more numbers than a person would write, as the mean label of each id does."""
    if hasattr(value, "iloc") or isinstance(value, np.ndarray):
        return bool(value.size > _MOST_SETTINGS)
    if not isinstance(value, dict | list | tuple):
        return False
    entries = value.values() if isinstance(value, dict) else value
    return sum(isinstance(x, float | np.floating) for x in entries) > _MOST_SETTINGS


def _is_fitted(value: Any, path: str) -> bool:
    if isinstance(value, nn.Module):
        return any(True for _ in value.parameters())
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim > 1 or path.endswith(("init", "coef"))
    if "Booster" in type(value).__name__ or type(value).__name__ == "FrozenEstimator":
        return True
    if not hasattr(value, "fit"):
        return False
    own = getattr(value, "__dict__", {})
    prefit = own.get("prefit") is True or (isinstance(cv := own.get("cv"), str) and cv == "prefit")
    return prefit or any(key.endswith("_") and not key.startswith("_") for key in own)


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, functools.partial):
        yield from enumerate([value.func, *value.args, *value.keywords.values()])
    elif inspect.isfunction(value):
        closure = inspect.getclosurevars(value)
        yield from (*closure.nonlocals.items(), *enumerate(value.__defaults__ or ()))
        # A library's function reads its own constants, and none of the user's variables.
        if "site-packages" not in value.__code__.co_filename:
            yield from closure.globals.items()
    elif hasattr(value, "__self__"):
        yield value.__name__, value.__self__
    else:
        yield from getattr(value, "__dict__", {}).items()
