"""The record of a search, from which the same command goes on where it was stopped."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from yolox_distill.atomic import MARK_KEY, mark_of, numbered_folders, write_whole

_FILE = "search.json"


class Journal:
    """What a search has measured and decided, and the time that it has spent. Its values are those of JSON."""

    def __init__(self, folder: Path, request: str, began: float) -> None:
        """Opens the journal in `folder`, or begins one. `began` is when this process took up the search."""
        self.folder, self._request = folder, request
        saved = _read(folder) or {"seconds": 0.0, "entries": {}}
        self._origin: float = began - saved["seconds"]
        self._entries: dict[str, Any] = saved["entries"]

    @property
    def seconds(self) -> float:
        """The time that the search has taken, over all its restarts."""
        return time.monotonic() - self._origin

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def put(self, key: str, value: Any) -> None:
        self._entries[key] = json.loads(json.dumps(value))
        self.save()

    def once(self, key: str, decide: Callable[[], Any]) -> Any:
        """Returns the entry, and makes it first if need be. A timing would come out otherwise a second time."""
        if key not in self._entries:
            self.put(key, decide())
        return self._entries[key]

    def save(self) -> None:
        record = {"request": self._request, "seconds": self.seconds, "entries": self._entries}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / _FILE, json.dumps({MARK_KEY: mark_of("auto"), **record}, indent=2).encode())


def folder_for(request: str, default: Path) -> Path:
    """Returns the folder in which this request was begun, or else the first free one of `default`, default-2, ..."""
    numbered = sorted(one for one in default.parent.glob("*") if one.name.startswith(default.name))
    begun = (folder for folder in numbered if (_read(folder) or {}).get("request") == request)
    return next(begun, None) or next(folder for folder in numbered_folders(default) if not folder.exists())


def _read(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record: dict[str, Any] = json.loads((folder / _FILE).read_bytes())
        return record if record[MARK_KEY] == mark_of("auto") else None
    return None
