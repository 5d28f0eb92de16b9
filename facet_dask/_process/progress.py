"""The hook through which an interface shows the progress of passes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias

Advance: TypeAlias = Callable[[int], object]
Display: TypeAlias = Callable[[str, int], AbstractContextManager[Advance]]

display: ContextVar[Display | None] = ContextVar("display", default=None)


def track(name: str, total: int) -> AbstractContextManager[Advance]:
    """A function to call, from any thread, with the number of blocks just finished."""
    show = display.get()
    return show(name, total) if show else nullcontext(lambda _: None)
