"""The names of Megvii's COCO-trained networks. Free of torch, so that arguments can be checked at once."""

from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path


@dataclass(frozen=True)
class Release:
    name: str
    side: int  # of the square input that it was trained and scored at

    @property
    def file_name(self) -> str:
        return f"{self.name.replace('-', '_')}.pth"


RELEASES = {
    release.name: release
    for release in (
        Release("yolox-nano", 416),
        Release("yolox-tiny", 416),
        Release("yolox-s", 640),
        Release("yolox-m", 640),
        Release("yolox-l", 640),
        Release("yolox-x", 640),
    )
}


def named_release(path: str | Path) -> Release | None:
    """The release that `path` names. A file of that name comes first."""
    release = RELEASES.get(str(path).lower().replace("_", "-"))
    return release if release and not Path(path).is_file() else None


def remedy_for_missing(path: str | Path) -> str:
    """What to tell someone whose `path` is neither a file nor a release."""
    stem = Path(path).name.lower().replace("_", "-").removesuffix(".pth")
    close = get_close_matches(stem, RELEASES, n=len(RELEASES), cutoff=0.75)
    if not close:
        return "Check the path."
    # To difflib, "yolox-large" is no nearer to "yolox-l" than to its neighbours.
    begun = [name for name in RELEASES if stem.replace("-", "").startswith(name.replace("-", ""))]
    return f"Did you mean {(begun or close)[0]!r}? These are downloaded by name: {', '.join(RELEASES)}."
