"""Approximate nearest neighbours by a forest of random projection trees (Dasgupta and Freund 2008)."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
_LEAF = 512  # references; up to so many, the search is exact
_TREES = 6
_QUERIES_AT_ONCE = 4096


def nearest(queries: NDArray[np.float32], references: NDArray[np.float32], count: int) -> Rows:
    """Returns the rows of the `count` references nearest to each query, nearest first, and -1 where they run out.

    A query meets a fixed number of references, however many there are and however alike they are.
    """
    best = np.full((len(queries), count), -1)
    distances = np.full(best.shape, np.inf, np.float32)
    if not len(references):
        return best
    rng = np.random.default_rng(0)
    for _ in range(_TREES if len(references) > _LEAF else 1):
        for asking, leaf in _leaves(queries, references, np.arange(len(queries)), np.arange(len(references)), rng):
            # Centred on the leaf, or float32 would lose the small differences between pictures of one fixed camera.
            centre = references[leaf].mean(axis=0)
            points = references[leaf] - centre
            for rows in np.array_split(asking, len(asking) // _QUERIES_AT_ONCE + 1):
                own = queries[rows] - centre
                gaps = np.square(points).sum(axis=1) - 2 * own @ points.T + np.square(own).sum(axis=1, keepdims=True)
                closest = np.argpartition(gaps, min(count, len(leaf)) - 1, axis=1)[:, :count]
                found, gaps = leaf[closest], np.take_along_axis(gaps, closest, axis=1)
                gaps[(found[:, :, None] == best[rows][:, None]).any(axis=2)] = np.inf  # An earlier tree had them.
                found, gaps = np.hstack([best[rows], found]), np.hstack([distances[rows], gaps])
                order = np.argsort(gaps, axis=1, kind="stable")[:, :count]
                best[rows], distances[rows] = (np.take_along_axis(both, order, axis=1) for both in (found, gaps))
    return best


def _leaves(
    queries: NDArray[np.float32], references: NDArray[np.float32], asking: Rows, among: Rows, rng: np.random.Generator
) -> Iterator[tuple[Rows, Rows]]:
    """Yields the queries and the references of each leaf. A node halves its references along a line between two."""
    if len(among) <= _LEAF:
        yield asking, among
        return
    first, second = references[rng.choice(among, 2, replace=False)]
    along = references[among] @ (first - second)
    order, half = np.argsort(along, kind="stable"), len(among) // 2
    is_low = queries[asking] @ (first - second) <= along[order[half - 1 : half + 1]].mean()
    for side, part in ((asking[is_low], order[:half]), (asking[~is_low], order[half:])):
        if len(side):
            yield from _leaves(queries, references, side, among[part], rng)
