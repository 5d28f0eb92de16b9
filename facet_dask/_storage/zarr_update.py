"""Moving the elements of a draft into an existing Zarr store.

Several folders cannot be renamed in one step. So every old element leaves before any new one
arrives, and `uns`, without which there is no result, leaves first and arrives last. At no moment
does the store hold parts of two results, and an update that was cut short can be run again.
"""

import json
import os
from pathlib import Path
from typing import Any

SLOTS = ("obsm", "varm", "uns")
# The root's metadata, as it is during the update and after it.
_DURING, _AFTER = "during.json", "after.json"


def can_update(store: Path) -> bool:
    """Whether every rename will be allowed: an update must not fail halfway."""
    folders = [store, *(store / slot for slot in SLOTS if (store / slot).exists())]
    device = store.parent.stat().st_dev
    return all(os.access(f, os.W_OK) and f.stat().st_dev == device for f in folders)


def prepare_update(draft: Path, store: Path) -> None:
    """Work out the store's new consolidated metadata, if it has any, from the draft's."""
    file = _metadata_file(store)
    root = json.loads(file.read_bytes()) if file.exists() else {}
    if not (index := _index_in(root)):
        return
    replaced = tuple(f"{name}/" for name in _elements(draft, store))
    added = _index_in(json.loads(_metadata_file(draft).read_bytes()))
    entries = {key: entry for key, entry in index.items() if not f"{key}/".startswith(replaced)}
    entries |= {key: entry for key, entry in added.items() if f"{key}/".startswith(replaced)}
    index.clear()
    index.update(sorted(entries.items(), key=lambda item: (item[0].count("/"), item[0])))
    (draft / _AFTER).write_text(json.dumps(root))
    if root.pop("consolidated_metadata", None):
        (draft / _DURING).write_text(json.dumps(root))


def finish_update(draft: Path, store: Path) -> None:
    """Move in whatever is still in the draft. The old elements end up there."""
    metadata, names = _metadata_file(store), _elements(draft, store)
    # Until the end, readers must find each element's metadata in its own folder.
    if (draft / _DURING).exists():
        os.replace(draft / _DURING, metadata)
    elif (draft / _AFTER).exists() and metadata.name == ".zmetadata":
        metadata.unlink(missing_ok=True)
    for name in reversed(names):
        if os.path.lexists(store / name):
            os.rename(store / name, draft / name.replace("/", "-"))
    for name in names:
        os.rename(draft / name, store / name)
    if (draft / _AFTER).exists():
        os.replace(draft / _AFTER, metadata)


def _elements(draft: Path, store: Path) -> list[str]:
    """What is to be moved: the entries of each slot, or the whole of one that the store lacks."""
    names = []
    for slot in filter(lambda slot: (draft / slot).is_dir(), SLOTS):
        entries = sorted(f"{slot}/{e.name}" for e in (draft / slot).iterdir() if e.is_dir())
        names += entries if (store / slot).exists() else [slot]
    return names


def _metadata_file(store: Path) -> Path:
    return store / ("zarr.json" if (store / "zarr.json").exists() else ".zmetadata")


def _index_in(root: dict[str, Any]) -> dict[str, Any]:
    """The consolidated metadata of either format, by path."""
    return (root.get("consolidated_metadata") or root).get("metadata", {})
