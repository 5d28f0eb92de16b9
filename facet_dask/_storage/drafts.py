"""Hidden drafts beside a local output, and what becomes of those that a killed process left.

The writers of one output take turns through a lock file. So whoever holds the lock knows that any
other draft of that output is abandoned. The end of a draft's name says what to do with it.
"""

import errno
import hashlib
import io
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from facet_dask._process.cleanup import remove
from facet_dask._process.signals import interrupted_between_steps, on_stop, uninterrupted
from facet_dask._storage.hdf5_output import apply_patches
from facet_dask._storage.location import Location
from facet_dask._storage.zarr_update import finish_update
from facet_dask.errors import FacetError, logger

_T = TypeVar("_T")
_OLD = ".old"  # The earlier output, which has stepped aside.
_UPDATE = ".update-"  # Complete changes to the output, followed by the stamp of its cells.


@dataclass(frozen=True)
class Draft:
    """The path of a draft, which its writer creates, and that of the output."""

    path: str
    final: str

    @property
    def aside(self) -> str:
        return self.path + _OLD

    @contextmanager
    def committing(self) -> Iterator[None]:
        """The last steps. Without working locks, a later writer may have cleared this draft."""
        lock = _lock_path(self.final)
        if not lock.exists() or lock.read_bytes() != os.fsencode(Path(self.path).name):
            raise taken_over(self.final)
        with uninterrupted():
            yield

    def apply_as_update(self) -> None:
        """Change the output by this draft. If that is cut short, the next run completes it."""
        update = Path(self.path + _UPDATE + _stamp(self.final))
        with self.committing():
            os.rename(self.path, update)
            _settle(update, self.final)


def taken_over(output: object) -> FacetError:
    return FacetError(f"Another run began to write {output}. Give each run its own output.")


def hidden_prefix(name: str) -> str:
    """How the names of an output's drafts begin. The output's own name may be too long."""
    return "." + hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


@contextmanager
def drafting(final: str, suffix: str) -> Iterator[Draft]:
    """A draft of the output at `final`. Nothing of it is left afterwards."""
    output, token = Path(final), uuid.uuid4().hex[:8]
    name = f"{hidden_prefix(output.name)}-{token}.partial{suffix}"
    draft = Draft(str(output.with_name(name)), final)
    with ExitStack() as stack:
        lock = stack.enter_context(_turn(final, wait=True))
        stack.enter_context(on_stop(draft.path, draft.aside))
        stack.callback(_settle_all, final, token)
        _settle_all(final)
        lock.truncate(0)
        lock.write(os.fsencode(name))
        yield draft


def recover(final: str, *, clear: bool = True) -> None:
    """Complete what a killed writer of `final` had begun to commit, and `clear` its drafts."""
    if _lock_path(final).exists():  # It outlasts only a writer that was killed.
        with suppress(OSError), _turn(final, wait=False):
            _settle_all(final, clear=clear)


def read_whole(location: Location, read: Callable[[], _T]) -> _T:
    """Read a file or store, and again if a result was committed to the store meanwhile."""

    def state() -> Any:
        with suppress(OSError):
            return (status := os.stat(os.path.join(location.url, "uns"))).st_ino, status.st_mtime_ns

    if location.remote:
        return read()
    recover(os.path.realpath(location.url), clear=False)
    for _ in range(3):
        before = state()
        try:
            found = read()
        except FacetError:
            if state() == before:
                raise
        else:
            if state() == before:
                return found
    raise FacetError(f"{location} keeps changing while it is read. Wait until it is written.")


def lock_file(file: io.FileIO, *, wait: bool) -> bool:
    """Lock a file until it is closed, as HDF5 does. False means that locks do not work here."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _lock_path(final: str) -> Path:
    return Path(final).with_name(f"{hidden_prefix(Path(final).name)}.partial-lock")


@contextmanager
def _turn(final: str, *, wait: bool) -> Iterator[io.FileIO]:
    """Hold the output's lock. Without `wait`, raise unless it is certain that nobody else does."""
    path = _lock_path(final)
    while True:
        with ExitStack() as stack:
            try:
                with uninterrupted():
                    file = stack.enter_context(io.FileIO(path, "a"))
                    if not lock_file(file, wait=False) and not wait:
                        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
                    if not _is_still_at(file, path):  # Its last holder has removed it.
                        continue
                    os.set_inheritable(file.fileno(), True)  # `cleanup.py` goes on holding it.
                    stack.enter_context(on_stop(str(path)))
                    stack.callback(_remove_lock, final)
            except BlockingIOError:
                if not wait:
                    raise
                logger.info("Waiting for another run that is writing %s.", final)
                lock_file(file, wait=True)
                continue
            yield file
            return


def _is_still_at(file: io.FileIO, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    return False


def _remove_lock(final: str) -> None:
    """While any draft is left, the lock file stays as the sign of it."""
    if not _leftovers(final):
        remove(str(_lock_path(final)))


def _leftovers(final: str, token: str = "") -> list[Path]:
    return list(Path(final).parent.glob(f"{hidden_prefix(Path(final).name)}-{token}*"))


def _settle_all(final: str, token: str = "", *, clear: bool = True) -> None:
    for leftover in _leftovers(final, token):
        if clear or leftover.suffix.startswith((_OLD, _UPDATE)):
            with interrupted_between_steps():
                _settle(leftover, final)


def _settle(leftover: Path, final: str) -> None:
    if leftover.suffix == _OLD and not os.path.lexists(final):
        os.rename(leftover, final)
    elif leftover.suffix == _UPDATE + _stamp(final):
        with uninterrupted():
            if leftover.is_dir():
                finish_update(leftover, Path(final))
            else:
                apply_patches(str(leftover), final)
            # Half removed, it must not pass for an update.
            leftover = leftover.rename(leftover.with_suffix(".done"))
    remove(str(leftover))


def _stamp(final: str) -> str:
    """Changes if a store is written anew, which an earlier update must then leave alone."""
    if os.path.isfile(final):
        return "file"  # Its patches hold the bytes that they expect.
    cells = os.path.join(final, "obs")
    return str(os.stat(cells).st_mtime_ns) if os.path.exists(cells) else "absent"
