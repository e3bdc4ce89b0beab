"""What a network has learnt from, as hashes that its checkpoints carry and from which no picture can be rebuilt."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.splitting.copies import nearest
from yolox_distill.data.splitting.signatures import Signatures

_FREQUENCIES = 11
_HASHES = np.dtype([("file", "<u8"), ("picture", "u1", (_FREQUENCIES**2 - 1) // 8)])
# In bits, of 120. Unrelated pictures differ in half of them.
_SAME_PICTURE, _SAME_SCENE = 12, 24
_CROWD = 4  # So many pictures of one scene are a fixed camera's, which the hash cannot tell apart.


@dataclass(frozen=True, eq=False)
class ImageHistory:
    """The images that a network has learnt from, and those that were checked and found not to be among them."""

    learnt: NDArray[Any]
    unseen: NDArray[Any]

    @classmethod
    def of(
        cls, learnt: Sequence[Signatures], unseen: Sequence[Signatures], inherited: Sequence["ImageHistory"] = ()
    ) -> "ImageHistory":
        """Returns the history of a run. It `inherited` what its start and its teachers had learnt."""
        return cls(
            _joined([*map(_hashes, learnt), *(history.learnt for history in inherited)]),
            _joined([*map(_hashes, unseen)]),
        )

    @classmethod
    def of_record(cls, record: Mapping[str, str]) -> "ImageHistory":
        return cls(*(np.frombuffer(base64.b64decode(record[key]), _HASHES) for key in ("learnt", "unseen")))

    def as_record(self) -> dict[str, str]:
        return {key: base64.b64encode(hashes.tobytes()).decode() for key, hashes in vars(self).items()}

    def has_learnt(self, images: Signatures) -> NDArray[np.bool_]:
        """Returns which images it has learnt from: as these very files, or at another size or compression."""
        is_learnt = np.isin(images.digests, self.learnt["file"])
        new = np.flatnonzero(images.has_picture & ~is_learnt & ~np.isin(images.digests, self.unseen["file"]))
        known = np.concatenate([self.learnt, self.unseen])["picture"]
        if len(new) and len(known):
            own, others = _picture_bits(images.select(new)), np.unpackbits(known, axis=1)
            found = nearest(own.astype(np.float32), others.astype(np.float32), _CROWD)
            bits = np.where(found < 0, np.inf, (own[:, None] != others[found]).sum(axis=2))
            is_copy = (bits[:, 0] <= _SAME_PICTURE) & (bits[:, -1] > _SAME_SCENE)
            is_learnt[new] = is_copy & (found[:, 0] < len(self.learnt))
        return is_learnt


def learnt_by_any(histories: Sequence[ImageHistory], images: Signatures) -> NDArray[np.bool_]:
    return np.any([np.zeros(len(images), bool), *(history.has_learnt(images) for history in histories)], axis=0)


def _picture_bits(images: Signatures) -> NDArray[np.bool_]:
    """Returns the signs of each thumbnail's lowest frequencies, without its mean."""
    return images.spectra()[:, :_FREQUENCIES, :_FREQUENCIES].reshape(len(images), _FREQUENCIES**2)[:, 1:] > 0


def _hashes(images: Signatures) -> NDArray[Any]:
    hashes = np.zeros(len(images), _HASHES)
    hashes["file"], hashes["picture"] = images.digests, np.packbits(_picture_bits(images), axis=1)
    return hashes[images.has_picture]


def _joined(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    hashes = np.concatenate([np.zeros(0, _HASHES), *parts])
    return hashes[np.unique(hashes["file"], return_index=True)[1]]
