"""What a detector can be pointed at: images, a video, a stream or a camera. Naming one needs neither torch nor PyAV."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from yolox_distill.errors import UserError
from yolox_distill.text import without_passwords

# FFmpeg would open much else: text as a video of its letters, and playlists that lead elsewhere.
VIDEO_SUFFIXES = tuple(f".{name}" for name in "mp4 m4v mov avi mkv webm mpg mpeg ts mts m2ts wmv flv ogv 3gp".split())  # noqa: SIM905
_SCHEMES = ("rtsp", "rtsps", "http", "https")
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/(/?)")
_CAMERA = re.compile(r"[0-9]{1,3}|/dev/(video[0-9]+|v4l/.+)")


@dataclass(frozen=True)
class Source:
    """A checked name of images or of a video. Only `address` may hold a password, and nothing prints it."""

    kind: Literal["folder", "image", "video", "stream", "camera"]
    name: str  # for messages
    address: str = field(repr=False)  # a path, a URL, or a camera's number or device

    @classmethod
    def of(cls, named: str | int | os.PathLike[str]) -> "Source":
        """Returns the source that a path, a URL or a camera's number names. A file called 0 wins over that camera."""
        if isinstance(named, bool) or not isinstance(named, str | int | os.PathLike):
            raise UserError(f"A source must be a path, a URL or a camera's number, not {type(named).__name__}.")
        text = str(named) if isinstance(named, int) else os.fspath(named)
        exists = not isinstance(named, int) and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
        if _CAMERA.fullmatch(text) and not (exists and text.isdigit()):
            return cls("camera", f"camera {text}", text)
        if not exists and is_url(text):
            return cls("stream", _server(text), _URL.sub(lambda start: start[0].lower(), text, count=1))
        if not exists:
            raise UserError(
                f"There is no {without_passwords(text)}. Name an image, a folder, a video file, a camera's number, or "
                "a URL that starts with rtsp:// or http://."
            )
        path = Path(text).expanduser()
        if path.is_dir():
            return cls("folder", str(path), str(path))
        return cls("video" if path.suffix.lower() in VIDEO_SUFFIXES else "image", str(path), str(path))

    @property
    def path(self) -> Path | None:
        """The file or the folder, or None for a stream or a camera."""
        return None if self.kind in ("stream", "camera") else Path(self.address)

    @property
    def file_name(self) -> str:
        """A name for the folder of its results."""
        return self.path.resolve().name if self.path else re.sub(r"[^\w.]+", "-", self.name)

    def __str__(self) -> str:
        return self.name


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def _server(url: str) -> str:
    """Returns the scheme, host and port alone, since cameras also take their passwords in the path and the query."""
    start = _URL.match(url)
    assert start
    scheme = start[1].lower()
    if scheme not in _SCHEMES or not start[2]:
        raise UserError(f"A stream's URL must be text that starts with {', '.join(f'{one}://' for one in _SCHEMES)}.")
    try:
        parts = urlsplit(url)
        # An @ after the host may be the true end of a password, whose start would then be taken for the host.
        if parts.hostname and parts.port != 0 and url.count("@") == parts.netloc.count("@"):
            return f"{scheme}://{parts.netloc.rpartition('@')[2]}"
    except ValueError:
        pass  # Its message quotes a part of the URL.
    raise UserError(
        f"The URL is not of the form {scheme}://USER:PASSWORD@HOST:PORT/PATH. In a password, write / as %2F, ? as %3F, "
        "# as %23, [ as %5B and ] as %5D; in the path, write @ as %40."
    )
