"""Each programme's activity on an existing UMAP or tissue, as small images of a fixed size."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from facet_dask._annotated.columns import column
from facet_dask._annotated.confounders import labels
from facet_dask._annotated.results import Result
from facet_dask._core.types import Floats, Indices
from facet_dask._report.grids import PALETTE, shades_of
from facet_dask.pl._layout import (
    Sections,
    activity_limits,
    embedding_slot,
    is_spatial,
    positions_in,
    section_column,
    some_cells,
)

_PLACES = {"umap": "the UMAP", "tsne": "the t-SNE", "spatial": "the tissue"}
_PIXELS = 360
_MOST_CELLS, _MOST_SECTIONS = 20_000, 9
# The share of the picture that the dots would cover if none overlapped.
_INK = 0.45
# Darker than in a heat map, so that average cells show against the white that comes last.
_COLOURS = bytes([*(0.93 * PALETTE).astype(np.uint8).ravel(), 255, 255, 255])


@dataclass(frozen=True)
class Map:
    """A PNG in base 64 for each programme. `sections` has names, and their x and y in percent."""

    caption: str
    images: list[str]
    sections: list[tuple[str, float, float]]
    section_width: float


def maps_of(result: Result) -> list[Map]:
    """The first of a UMAP and a t-SNE that the data have, and their positions in the tissue."""
    adata = result.adata
    flat = embedding_slot(adata, "umap") or embedding_slot(adata, "tsne")
    slots = filter(None, (flat, embedding_slot(adata, "spatial")))
    drawn = (_map(result, slot) for slot in slots if adata.obsm[slot].shape[1:] > (1,))
    return [found for found in drawn if found]


def _map(result: Result, slot: str) -> Map | None:
    adata, positions = result.adata, positions_in(result.adata, slot)
    is_shown, caption = np.isfinite(positions).all(axis=1), _PLACES[slot.removeprefix("X_")]
    if not is_shown.any():
        return None
    if name := section_column(adata) if is_spatial(slot) else None:
        sections = column(adata.obs, name, "sections")
        codes, names = labels(sections)
        sizes = np.bincount(codes, is_shown)
        is_shown &= np.isin(codes, np.argsort(-sizes, kind="stable")[:_MOST_SECTIONS])
        caption += f", with each {name} apart"
        caption += f" (the largest {_MOST_SECTIONS} of {len(names)})" * (
            len(names) > _MOST_SECTIONS
        )
    rows = np.flatnonzero(is_shown)[some_cells(int(is_shown.sum()), _MOST_CELLS)]
    if len(rows) < is_shown.sum():
        caption += f", in a sample of {len(rows):,} cells"
    # Images run downwards, as tissue coordinates do.
    placed = Sections(positions[rows] * [1, 1 if is_spatial(slot) else -1], [], np.zeros((0, 2)))
    if name:
        placed = Sections.side_by_side(positions[rows], sections.iloc[rows])

    radius = np.clip(np.sqrt(_INK * _PIXELS**2 / np.pi / len(rows)), 1, 4)
    low, extent = placed.positions.min(axis=0), np.ptp(placed.positions, axis=0)
    margin = np.array([5, 24 if name else 5])
    scale = (_PIXELS - 2 * margin.max()) / (extent.max() or 1)
    size = np.ceil(extent * scale + margin + 6).astype(np.intp)
    centres = np.rint((placed.positions - low) * scale + margin).astype(np.intp)
    corners = 100 * ((placed.corners - low) * scale + margin) / size
    return Map(
        caption,
        _images(result.scores[rows].astype(np.float64), centres, radius, size),
        [(text, x, y) for text, (x, y) in zip(placed.names, corners, strict=True)],
        100 / max(len(np.unique(corners[:, 0])), 1) - 2,
    )


def _images(scores: Floats, centres: Indices, radius: float, size: Indices) -> list[str]:
    """Where dots overlap, a pixel takes their mean, so no cell hides another."""
    from PIL import Image

    width, height = size
    square = np.mgrid[-4:5, -4:5].reshape(2, -1).T
    dot = square[np.hypot(*square.T) <= radius]
    covered, places = np.unique((centres[:, None] + dot) @ [1, width], return_inverse=True)
    cells = np.repeat(np.arange(len(centres)), len(dot))
    cover = sparse.csr_array((np.ones(len(cells)), (places.ravel(), cells)))
    depth, images = cover.sum(axis=1), []
    for activity, limit in zip(scores.T, activity_limits(scores), strict=True):
        pixels = np.full(width * height, len(PALETTE), np.uint8)
        pixels[covered] = shades_of(cover @ activity / depth, limit)
        image, png = Image.fromarray(pixels.reshape(height, width)), io.BytesIO()
        image.putpalette(_COLOURS)
        image.save(png, "png", compress_level=3)
        images.append(base64.b64encode(png.getvalue()).decode())
    return images
