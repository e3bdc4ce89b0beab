"""Turning SIGINT and SIGTERM into a request to stop after the step."""

import signal
import threading
from types import FrameType
from typing import Any

from yolox_distill.progress import announce


class StopRequest:
    """While entered, a signal only sets `signal_number`. A second SIGINT raises KeyboardInterrupt."""

    def __init__(self, announce: bool) -> None:
        self._announce = announce
        self.signal_number = 0
        self._interrupted = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self.signal_number = number
        if self._announce:
            announce("Finishing the step and saving. Another Ctrl-C stops at once.")
