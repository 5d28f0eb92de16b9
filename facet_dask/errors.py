"""What the package raises, warns and logs. Messages name an option as `name` or name=value."""

import inspect
import logging
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice

logger = logging.getLogger("facet_dask")

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)
_is_silent: ContextVar[bool] = ContextVar("is_silent", default=False)
_wording: ContextVar[Callable[[str], str]] = ContextVar("wording", default=str)
# An option starts a word. The same text inside a path, as in runs/gamma=0.2, is not one.
_OPTION = re.compile(r"`(\w+)`|(?<![^\s(])(\w+)=('[^']*'|\w+)")


class FacetError(ValueError):
    """A problem with the input or the options. The message gives the cause and the remedy."""


class MemoryLimitError(FacetError):
    """The job cannot fit within the memory limit."""


class FacetWarning(UserWarning):
    """The result stands, but there is something that its user should know."""


def warn(message: str, *, routine: bool = False) -> None:
    """Tell the user, and collect the message for the result.

    It is a `FacetWarning` that points at the caller's own code. A `routine` one, about what
    ordinary data call for, is logged instead, so that it cannot be turned into an error.
    """
    message = _wording.get()(message)
    if (collected := _collected.get()) is not None:
        if message in collected:
            return
        collected.append(message)
    if _is_silent.get():
        return
    if routine:
        logger.warning("%s", message)
        return
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("facet_dask"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, FacetWarning, stacklevel=level)


@contextmanager
def collected_warnings(said: Iterable[str] = ()) -> Iterator[list[str]]:
    """The warnings of one job, each once, to store with its result.

    Inner steps share the list. A step that adds to a result starts from what was `said` of it.
    """
    outer = _collected.get()
    collected = [] if outer is None else outer
    collected += [message for message in said if message not in collected]
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


@contextmanager
def unsaid_warnings() -> Iterator[list[str]]:
    """Collect warnings without telling anyone, as a worker does for its driver to say."""
    token = _is_silent.set(True)
    try:
        with collected_warnings() as collected:
            yield collected
    finally:
        _is_silent.reset(token)


def respell(message: str, spell: Callable[[str, str | None], str | None]) -> str:
    """Name options as an interface does. `spell` takes a name and any value, and may give None."""
    return _OPTION.sub(lambda found: spell(found[1] or found[2], found[3]) or found[0], message)


@contextmanager
def reworded(wording: Callable[[str], str]) -> Iterator[None]:
    """Pass the text of every error and warning through `wording`."""
    token = _wording.set(wording)
    try:
        yield
    except FacetError as error:
        error.args = tuple(wording(part) if isinstance(part, str) else part for part in error.args)
        raise
    finally:
        _wording.reset(token)


def format_list(items: Collection[object], limit: int = 5) -> str:
    """List the first few items for a message."""
    shown = ", ".join(map(str, islice(items, limit)))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
