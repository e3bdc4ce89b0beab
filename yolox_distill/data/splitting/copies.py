"""Finding the images that are one picture: the same file, or a resized, re-encoded, mirrored or turned copy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.images import UnreadableImage
from yolox_distill.data.splitting.signatures import Pixels, Signatures, cached_results

_CANDIDATES = 3
_ORIENTATIONS = 8  # four quarter turns, and the same mirrored
_FREQUENCIES = 10  # along each side; higher ones hold mostly a resize's noise
_PAIRS_AT_ONCE = 4096
# In levels of 255. Two thumbnails may differ by the first, plus the second times their contrast.
_THUMBNAIL_GAP = (3.0, 0.2)
_COMPARED_SIDE = 512
_TIMES_THE_NOISE, _MOST_GAP = 5.0, 24.0  # A spot may differ by so many times the mean difference, up to this.
_LEAF = 512  # The images in a leaf of a search tree. Up to so many, the search is exact.
_TREES = 6
_QUERIES_AT_ONCE = 4096

Rows = NDArray[np.int64]


class _Tolerance(NamedTuple):
    """How far a copy may differ from its original, in compared pixels and in levels of 255."""

    blur: float
    shift: int  # Resizers disagree by a part of a pixel.
    of_edges: float  # the share of an edge's height by which compression may ring beside it
    least_gap: float


_RE_ENCODED = _Tolerance(blur=1.2, shift=0, of_edges=0.06, least_gap=3.0)
_RESIZED = _Tolerance(blur=1.2, shift=1, of_edges=0.25, least_gap=12.0)
_COLOUR = _Tolerance(blur=1.6, shift=1, of_edges=0.25, least_gap=16.0)  # JPEG keeps it far more coarsely.


def find_copies(images: Signatures, originals: Signatures | None = None) -> list[tuple[int, int]]:
    """Returns pairs of a row of `images` and a row of `originals` that is the same picture, in linear time.

    Without `originals`, the images are compared among themselves. An image that has several copies is paired with
    at least one. Thumbnails only propose pairs; the pixels decide, so that one moved object makes another photo.
    """
    among_themselves, originals = originals is None, images if originals is None else originals
    first_of = {digest: row for row, digest in reversed(_digests_by_row(originals).items())}
    own = _digests_by_row(images)
    pairs = [(row, first_of[digest]) for row, digest in own.items() if digest in first_of]
    pairs = [(row, other) for row, other in pairs if not (among_themselves and row == other)]
    asking = np.array(sorted(own.keys() - {row for row, _ in pairs}), dtype=np.int64)
    distinct = np.array(sorted(first_of.values()), dtype=np.int64)

    found = nearest(_features(images)[asking], _features(originals)[distinct], _CANDIDATES + among_themselves)
    proposed = np.column_stack([asking[np.nonzero(found >= 0)[0]], distinct[found[found >= 0]]])
    if among_themselves:
        proposed = np.unique(np.sort(proposed[proposed[:, 0] != proposed[:, 1]], axis=1)[:, ::-1], axis=0)
    alike = _with_alike_thumbnails(images, originals, proposed)

    def compare(index: int) -> bytes:
        row, other, orientation = alike[index]
        size = (2 * _COMPARED_SIDE, 2 * _COMPARED_SIDE)
        try:
            one, two = images.pixels(row, size), _oriented(originals.pixels(other, size), orientation)
        except UnreadableImage:
            return b"0"
        return b"1" if is_same_picture(one, two) else b"0"

    if images.read_own or originals.read_own:  # A user's code need not be safe for threads.
        verdicts = list(map(compare, range(len(alike))))
    else:
        keys = [images.digests[row].tobytes() + originals.digests[other].tobytes() for row, other, _ in alike]
        verdicts = list(cached_results("copies-1", keys, compare))
    pairs += [(row, other) for (row, other, _), verdict in zip(alike, verdicts, strict=True) if verdict == b"1"]
    return sorted(pairs)


def is_same_picture(first: Pixels, second: Pixels) -> bool:
    """Returns whether no spot of two images differs by more than resampling and compression explain."""
    # The photos of one camera have one size, so those are held to the stricter measure.
    tolerance = _RE_ENCODED if first.shape == second.shape else _RESIZED
    height, width = np.minimum(first.shape[:2], second.shape[:2])
    scale = min(0.5, _COMPARED_SIDE / max(height, width))
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    (one, *colours), (two, *other_colours) = (
        cv2.split(cv2.cvtColor(cv2.resize(image, size, interpolation=cv2.INTER_AREA), cv2.COLOR_BGR2YCrCb))
        for image in (first, second)
    )
    spot, usual = _differences(one, two, tolerance)
    if spot > np.clip(_TIMES_THE_NOISE * usual, tolerance.least_gap, _MOST_GAP):
        return False
    if _is_grey(colours) or _is_grey(other_colours):
        return True
    pairs = zip(colours, other_colours, strict=True)
    return all(_differences(*pair, _COLOUR)[0] <= _COLOUR.least_gap for pair in pairs)


def _oriented(image: NDArray[Any], orientation: int) -> NDArray[Any]:
    is_mirrored, turns = divmod(orientation, 4)
    return np.rot90(image[:, ::-1] if is_mirrored else image, turns)


def _differences(first: NDArray[Any], second: NDArray[Any], tolerance: _Tolerance) -> tuple[float, float]:
    """Returns the largest difference of two planes that no edge explains, and their mean difference."""
    one, two = (cv2.GaussianBlur(plane.astype(np.float32), (0, 0), tolerance.blur) for plane in (first, second))
    (low, high), (other_low, other_high) = (_range_nearby(plane, 1 + 2 * tolerance.shift) for plane in (one, two))
    outside = np.maximum(np.maximum(other_low - one, one - other_high), np.maximum(low - two, two - high))
    edges = np.minimum(*(np.subtract(*_range_nearby(plane, 7)[::-1]) for plane in (one, two)))
    return float((outside - tolerance.of_edges * edges).max()), float(np.abs(one - two).mean())


def _range_nearby(image: NDArray[Any], side: int) -> tuple[NDArray[Any], NDArray[Any]]:
    window = np.ones((side, side), np.uint8)
    return cv2.erode(image, window), cv2.dilate(image, window)


def _is_grey(colours: list[NDArray[Any]]) -> bool:
    return all(np.ptp(plane) <= 2 for plane in colours)


def _digests_by_row(images: Signatures) -> dict[int, int]:
    rows = np.flatnonzero(images.has_picture)
    return dict(zip(rows.tolist(), images.digests[rows].tolist(), strict=True))


def _features(images: Signatures) -> NDArray[np.float32]:
    """Returns vectors that are close for thumbnails that are alike, however those are mirrored or turned."""
    sizes = np.abs(images.spectra()[:, :_FREQUENCIES, :_FREQUENCIES])  # Mirroring only changes signs.
    turned, upper = sizes.transpose(0, 2, 1), np.triu(np.ones(sizes.shape[1:], bool))
    return np.where(upper, sizes + turned, np.abs(sizes - turned)).reshape(len(sizes), _FREQUENCIES**2)


def _with_alike_thumbnails(images: Signatures, originals: Signatures, pairs: NDArray[Any]) -> list[list[int]]:
    """Returns the pairs whose thumbnails are alike, each with the orientation of the second in which they are."""
    alike, (least, of_contrast) = [], _THUMBNAIL_GAP
    for first in range(0, len(pairs), _PAIRS_AT_ONCE):
        some = pairs[first : first + _PAIRS_AT_ONCE]
        one, two = (  # [SIDE, SIDE, pairs]
            side.thumbnails[rows].astype(np.float32).transpose(1, 2, 0)
            for side, rows in zip((images, originals), some.T, strict=True)
        )
        gaps = np.stack([np.abs(one - _oriented(two, way)).max(axis=(0, 1)) for way in range(_ORIENTATIONS)])
        is_alike = gaps.min(axis=0) <= least + of_contrast * np.ptp(one, axis=(0, 1))
        alike += np.column_stack([some, gaps.argmin(axis=0)])[is_alike].tolist()
    return alike


def nearest(queries: NDArray[np.float32], references: NDArray[np.float32], count: int) -> Rows:
    """Returns the rows of the `count` references nearest to each query, nearest first, and -1 where they run out.

    The search is approximate, by a forest of random projection trees (Dasgupta and Freund 2008). A query meets a fixed
    number of references, however many there are and however alike they are.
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
