"""What a storage library's error means: whether it may pass, and what the user can do."""

from __future__ import annotations

from typing import Any

from facet_dask.errors import FacetError

# Some releases of fsspec raise the second for a member that a zip archive lacks.
ABSENT_FILE = (FileNotFoundError, KeyError)


class MissingInputError(FileNotFoundError, FacetError):
    """There is nothing at the path."""


class InUseError(FacetError):
    """Another program holds the file's lock."""


def unmasked(error: Exception) -> Exception:
    """fsspec reports any refusal by a web server as a missing file, caused by that refusal."""
    cause: Any = error.__cause__
    masked = isinstance(error, FileNotFoundError) and getattr(cause, "status", 404) != 404
    return cause if masked else error


def may_pass(error: Exception) -> bool:
    """Whether another try could succeed."""
    status = getattr(error, "status", None)
    if isinstance(status, int):
        return status >= 500 or status == 429
    final = FileNotFoundError | PermissionError | ImportError | ValueError | KeyError | TypeError
    return not isinstance(error, final)


def explained(error: Exception, what: str, cause: str) -> FacetError:
    """The error to raise for a failure to read `what`. `cause` is its text, free of secrets."""
    if isinstance(error, FileNotFoundError):
        return MissingInputError(f"Cannot find {what}. Check the path.")
    failure = f"Cannot read {what}: {cause.rstrip('.')}."
    if isinstance(error, BlockingIOError):
        return InUseError(
            f"{failure} Another program has it open for writing. Close it there, or, if the file "
            "system has no locks, set HDF5_USE_FILE_LOCKING=FALSE."
        )
    if isinstance(error, PermissionError) or getattr(error, "status", None) in {401, 403}:
        remedy = "Check its permissions, or the storage options."
    elif isinstance(error, ImportError):
        remedy = "Install the package that is named."
    else:
        remedy = "It may be truncated, damaged or of another format. Copy or write it again."
    return FacetError(f"{failure} {remedy}")
