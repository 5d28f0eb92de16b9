"""Which genes belong to each programme: every gene is regressed on all activities together."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincc

from facet_dask._core.types import Floats, Indices, Mask

_LEADERS = 5
# Below this skewness the gamma distribution is the normal one.
_SYMMETRIC = 1e-3


@dataclass(frozen=True, kw_only=True)
class Products:
    """Sums over the cells, once the design and depth are regressed out of everything.

    y is a gene's expression, and a = bW the activities, where b are the model's genes.
    """

    aa: Floats
    ya: Floats
    yy: Floats
    own_genes: Indices  # Where the genes b are among the genes y.
    weights: Floats
    ba: Floats
    bb: Floats
    yb: Floats
    freedom: int

    def regress(self) -> tuple[Floats, Floats]:
        """Each gene's effect in each programme, in standard deviations of both, and its t.

        A gene of the model is regressed on activities from which its own share has been taken out.
        """
        inverse, ya = np.linalg.pinv(self.aa, 1e-10, hermitian=True), self.ya.copy()
        slopes, spreads = ya @ inverse, np.tile(inverse.diagonal(), (len(ya), 1))
        for gene, w, ba, bb, yb in zip(
            self.own_genes, self.weights, self.ba, self.bb, self.yb, strict=True
        ):
            without = self.aa - np.outer(w, ba) - np.outer(ba, w) + bb * np.outer(w, w)
            own = np.linalg.inv(without + 1e-10 * self.aa.trace() * np.eye(len(w)))
            ya[gene] -= yb * w
            slopes[gene], spreads[gene] = own @ ya[gene], own.diagonal()
        varies = np.where(self.yy > 0, self.yy, np.inf)
        residual = np.maximum(varies - (slopes * ya).sum(axis=1), 1e-12 * varies) / self.freedom
        errors = np.sqrt(residual[:, None] * np.where(spreads > 0, spreads, np.inf))
        return slopes * np.sqrt(self.aa.diagonal() / varies[:, None]), slopes / errors


def upper_tail(t: Floats, skewness: Floats) -> Floats:
    """The chance of so large a t, under a gamma distribution with this skewness.

    One count of a rare gene, in one cell of a rare type, gives a t that the normal distribution
    would call impossible.
    """
    shape = 4 / np.maximum(skewness, _SYMMETRIC) ** 2
    return gammaincc(shape, np.maximum(shape + t * np.sqrt(shape), 0))


def is_considerable(effects: Floats, significant: Mask, share: float) -> Mask:
    """On a million cells everything is significant, so a member must not be faint either."""
    leading = np.sort(np.where(significant, effects, 0), axis=0)[-_LEADERS:]
    return significant & (effects >= share * leading.mean(axis=0))
