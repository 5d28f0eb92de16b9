"""The parts of docstrings that many functions share."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

from facet_dask._options.table import OPTIONS

_Documented = TypeVar("_Documented", bound=Callable[..., Any])

_SHARED = {name: option.help for name, option in OPTIONS.items()} | {
    "adata": "Data with a result, such as :func:`facet_dask.tl.facet` writes.",
    "key": "The result's key in `uns`.",
    "key_added": "Store the result under this key in `obsm`, `varm` and `uns`.",
    "copy": "Return a copy with the result, and leave `adata` as it is.",
    "components": "Programmes by number or by name. The default is all.",
    "ax": "The axes to draw on. The default is a new figure.",
    "show": "Whether to show the figure. The default follows scanpy's `settings.autoshow`.",
    "save": "A path to write the figure to.",
    "storage_options": "Passed to fsspec for a URL.",
}
_PARAMETERS = re.compile(r"^Parameters\n-+\n(.*?)(?:\n\n|\Z)", re.M | re.S)
_ENTRY = re.compile(r"^(\S.*)\n((?: .*\n?)+)", re.M)
_NEXT_SECTION = re.compile(r"^(?=\w+\n-+\n)|\Z", re.M)


def documented(function: _Documented) -> _Documented:
    """List every parameter in the docstring. Those that it leaves out get their shared text."""
    if (text := inspect.getdoc(function)) is None:  # Python was started with -OO.
        return function
    own = _PARAMETERS.search(text)
    described = {name: textwrap.fill(shared, 92) for name, shared in _SHARED.items()}
    for names, description in _ENTRY.findall(own[1] if own else ""):
        described |= dict.fromkeys(names.replace("*", "").split(", "), textwrap.dedent(description))
    entries = [
        f"{name}\n{textwrap.indent(described[name].rstrip(), '    ')}\n"
        for name in inspect.signature(function).parameters
    ]
    section = f"Parameters\n----------\n{''.join(entries)}\n"
    function.__doc__ = _NEXT_SECTION.sub(lambda _: section, _PARAMETERS.sub("", text), count=1)
    return function
