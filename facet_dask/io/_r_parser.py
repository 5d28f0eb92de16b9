"""Parsing R's files with `rdata`, without running any of the code in them."""

from __future__ import annotations

import re
from typing import IO, Any

from rdata.parser import DEFAULT_ALTREP_MAP, RObject, RObjectInfo, RObjectType, parse_data
from rdata.parser._xdr import ParserXDR

# R's codes for the types that rdata's parser lacks.
_RAW, _WEAK_REFERENCE, _PACKAGE, _NAMESPACE, _BASE_NAMESPACE, _UNBOUND = 24, 23, 248, 249, 250, 252
_BYTECODE_PARTS = {2, 6, 21, 239, 240, 243, 244}
_HAS_ATTRIBUTES = 1 << 9
_CONSTRUCTORS = {**DEFAULT_ALTREP_MAP, b"wrap_list": DEFAULT_ALTREP_MAP[b"wrap_real"]}


def parse(file: IO[bytes]) -> RObject:
    """What `saveRDS` wrote, or the named list of objects that `save` wrote."""
    start = file.read(2)
    if start == b"RD" and re.fullmatch(rb".\d\n", file.read(3)):
        start = file.read(2)
    if start != b"X\n":
        return parse_data(
            start + file.read(), altrep_constructor_dict=_CONSTRUCTORS, extension=".rds"
        ).object
    return _Parser(file).parse_all().object


class _Parser(ParserXDR):
    """rdata's parser, reading from a stream, and stepping over the types that it lacks.

    Its own functions hold the whole unpacked file twice beside the result. And they fail on any
    object that keeps a few raw bytes or one of R's own functions, as a stored UMAP model does.
    """

    def __init__(self, file: Any) -> None:
        super().__init__(memoryview(b""), expand_altrep=True, altrep_constructor_dict=_CONSTRUCTORS)
        self.file = file
        self._next_int: int | None = None

    def parse_int(self) -> int:
        number, self._next_int = self._next_int, None
        if number is not None:
            return number
        if len(data := self.file.read(4)) < 4:
            raise EOFError("it ends too early")
        return int.from_bytes(data, "big", signed=True)

    def parse_R_object(
        self,
        reference_list: list[RObject] | None = None,
        bytecode_rep_list: list[RObject | None] | None = None,
        info_int: int | None = None,
    ) -> RObject:
        references = [] if reference_list is None else reference_list
        if info_int in _BYTECODE_PARTS:  # These have no flags of their own.
            return super().parse_R_object(references, bytecode_rep_list, info_int)
        flags = self.parse_int()
        kind = flags & 0xFF
        if kind not in {_RAW, _WEAK_REFERENCE, _BASE_NAMESPACE, _UNBOUND}:
            self._next_int = _NAMESPACE if kind == _PACKAGE else flags  # The two are stored alike.
            return super().parse_R_object(references, bytecode_rep_list, info_int)
        nothing = RObject(RObjectInfo(RObjectType.NILVALUE, False, False, False, 0, 0), None, None)
        if kind == _RAW:
            self.file.read(self.parse_int())
        if kind == _WEAK_REFERENCE:
            references.append(nothing)
        if flags & _HAS_ATTRIBUTES:
            self.parse_R_object(references, bytecode_rep_list)
        return nothing
