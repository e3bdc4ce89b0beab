"""The names of Megvii's COCO-trained networks. Free of torch, so that arguments can be checked at once."""

from difflib import get_close_matches
from pathlib import Path

# The side of the square input that each was trained and scored at.
RELEASES = {
    "yolox-nano": 416,
    "yolox-tiny": 416,
    "yolox-s": 640,
    "yolox-m": 640,
    "yolox-l": 640,
    "yolox-x": 640,
    "yolox-darknet": 640,
}


def named_release(path: str | Path) -> str | None:
    """Returns the release that `path` names, if any. A file of that name comes first."""
    name = str(path).lower().replace("_", "-")
    return name if name in RELEASES and not Path(path).is_file() else None


def remedy_for_missing(path: str | Path) -> str:
    """Returns the advice for someone whose `path` is neither a file nor a release."""
    stem = Path(path).name.lower().replace("_", "-").removesuffix(".pth")
    close = get_close_matches(stem, RELEASES, n=len(RELEASES), cutoff=0.75)
    if not close:
        return "Check the path."
    # To difflib, "yolox-large" is no nearer to "yolox-l" than to its neighbours.
    begun = [name for name in RELEASES if stem.replace("-", "").startswith(name.replace("-", ""))]
    return f"Did you mean {(begun or close)[0]!r}? These are downloaded by name: {', '.join(RELEASES)}."
