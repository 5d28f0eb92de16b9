"""What an option is, and how its value is checked."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, Self

from facet_dask.errors import FacetError

Kind = Literal["choice", "flag", "count", "positive", "text", "names", "counts", "numbers", "seed"]


@dataclass(frozen=True)
class Option:
    """The first sentence of `help` also serves the command line.

    There it is `flag`, if its own name will not do, and also `short`.

    A value is of the `kind`, or one of the `words`. An explicit None stands for `none_means`.
    """

    default: Any
    kind: Kind
    help: str
    words: tuple[str, ...] = ()
    none_means: Any = None
    short: str = ""
    flag: str = ""

    def checked(self, name: str, value: Any) -> Any:
        """The value in its one stored form, or an error."""
        if getattr(value, "shape", None) == ():  # A NumPy scalar, as from a stored result.
            value = value.item()
        if self.kind == "names":
            return tuple(as_names(value))
        value = self.none_means if value is None else value
        if value is self.default or value is self.none_means is not None:
            return value
        if isinstance(value, str) and value in self.words:
            return value
        if self.kind == "choice" or (self.kind == "flag" and self.words):
            check_choice(name, value, self.words + (True, False) * (self.kind == "flag"))
        elif self.kind == "count":
            check_count(name, value)
        elif self.kind == "positive" and not value == self.none_means == math.inf:
            check_positive(name, value)
        return bool(value) if self.kind == "flag" else value


def option(default: Any, kind: Kind, text: str, **details: Any) -> Any:
    """Declare a field of an `OptionGroup`."""
    return field(default=default, metadata={"option": Option(default, kind, text, **details)})


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """Values of some options, checked when they are set."""

    def __post_init__(self) -> None:
        for name, declared in self.table().items():
            object.__setattr__(self, name, declared.checked(name, getattr(self, name)))

    @classmethod
    def table(cls) -> dict[str, Option]:
        return {f.name: f.metadata["option"] for f in fields(cls) if "option" in f.metadata}

    @classmethod
    def among(cls, arguments: Mapping[str, Any], **further: Any) -> Self:
        """This group's share of a call's arguments. The others take their defaults."""
        return cls(
            **{name: arguments[name] for name in cls.table() if name in arguments}, **further
        )

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.table()}


def as_names(names: str | Iterable[Any] | None) -> list[str]:
    """One name, several or none, as a list."""
    return [] if names is None else [names] if isinstance(names, str) else list(map(str, names))


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that a tuple, or a `Literal` type, does not list."""
    choices = getattr(choices, "__args__", choices)
    if not any(value is c or (isinstance(value, str) and value == c) for c in choices):
        listed = ", ".join(map(repr, choices))
        raise FacetError(f"`{name}` must be one of {listed}, not {value!r}.")


def check_count(name: str, value: Any) -> None:
    """Refuse anything but a positive whole number."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise FacetError(f"`{name}` must be a positive whole number, not {value!r}.")


def check_positive(name: str, value: Any) -> None:
    """Refuse anything but a positive, finite number."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise FacetError(f"`{name}` must be a positive number, not {value!r}.")
