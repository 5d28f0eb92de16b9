"""What a storage library's error means: whether it may pass, and what the user can do."""

from __future__ import annotations

import re
from collections.abc import Iterator

from facet_dask.errors import FacetError

# Some releases of fsspec raise the second for a member that a zip archive lacks.
ABSENT_FILE = (FileNotFoundError, KeyError)
_NETWORK_LIBRARIES = {"aiohttp", "aiobotocore", "azure", "botocore", "gcsfs", "paramiko"}
_MISSING_FILTER = re.compile(r"filter.*not registered|can't open directory|find plugin")


class MissingInputError(FileNotFoundError, FacetError):
    """There is nothing at the path."""


class InUseError(FacetError):
    """Another program holds the file's lock."""


class ServerError(FacetError):
    """A server did not deliver. That says nothing of the file, so no part may be left out."""


class ForbiddenError(ServerError):
    """A server refused access."""


class NoRangesError(Exception):
    """A web server sends a large file whole, when asked for a part of it."""


def lacks_locks(error: Exception) -> bool:
    """Whether HDF5 failed because the file system has no locks, as on some clusters."""
    return "unable to lock file" in str(error) and not isinstance(error, BlockingIOError)


def may_pass(error: Exception) -> bool:
    """Whether another try could succeed."""
    if status := _status(error):
        return status >= 500 or status in {408, 429}
    final = (*ABSENT_FILE, PermissionError, ImportError, ValueError, TypeError, NoRangesError)
    return not (isinstance(error, final) or _lacks_credentials(error))


def explained(error: Exception, what: str, cause: str) -> FacetError:
    """The error to raise for a failure to read `what`. `cause` is its text, free of secrets."""
    if isinstance(error, FileNotFoundError):
        return MissingInputError(f"Cannot find {what}. Check the path.")
    status = _status(error)
    cause = f"the server answered {status}" if status else cause or type(error).__name__
    failure = f"Cannot read {what}: {cause.rstrip('.')}."
    if isinstance(error, NoRangesError):
        return ServerError(f"{failure} Download it first, or use a server with range requests.")
    if status in {401, 403} or _lacks_credentials(error):
        return ForbiddenError(
            f"{failure} Check the address and the storage options. A signed link may have "
            'expired, and a public bucket needs {"anon": true} on S3, {"token": "anon"} on GCS.'
        )
    if status or any(map(_is_from_network, _causes(error))):
        return ServerError(f"{failure} Check the address and the connection, or try again later.")
    if isinstance(error, BlockingIOError):
        return InUseError(f"{failure} Another program has it open for writing. Close it there.")
    return FacetError(f"{failure} {_remedy(error)}")


def _remedy(error: Exception) -> str:
    if lacks_locks(error):
        return "Its file system has no locks. Set HDF5_USE_FILE_LOCKING=FALSE."
    if _MISSING_FILTER.search(str(error)):
        return "Its compression needs a plugin of HDF5. Run `pip install hdf5plugin`."
    if isinstance(error, PermissionError):
        return "Check its permissions, or the storage options."
    if isinstance(error, ImportError):
        return "Install the package that is named. `facet-dask[remote]` has those for URLs."
    return "It may be truncated, damaged or of another format. Copy or write it again."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_from_network(error: BaseException) -> bool:
    library = type(error).__module__.partition(".")[0]
    return isinstance(error, ConnectionError | TimeoutError) or library in _NETWORK_LIBRARIES


def _lacks_credentials(error: Exception) -> bool:
    return any(type(cause).__name__ == "NoCredentialsError" for cause in _causes(error))


def _status(error: Exception) -> int | None:
    """The HTTP status of a refusal, as aiohttp, gcsfs and botocore each report it."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden: "):  # From gcsfs.
        return 403
    for cause in filter(_is_from_network, _causes(error)):
        status = getattr(cause, "status", None)
        if type(cause).__module__.startswith("gcsfs"):
            status = getattr(cause, "code", None)
        if isinstance(response := getattr(cause, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status, int) and status >= 400:
            return status
    return None
