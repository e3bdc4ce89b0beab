"""Reading cameras and streams, which do not wait for the detector and may break off."""

import errno
import os
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from loguru import logger

from yolox_distill.errors import UserError
from yolox_distill.inference.frames import Frame, Frames
from yolox_distill.inference.sources import Source
from yolox_distill.inference.video import ANY_METADATA, Decoder, Recording, open_file

_STREAM_OPTIONS = {
    # A server's playlist must not lead to the files of this machine.
    "protocol_whitelist": "http,https,httpproxy,rtsp,rtsps,rtp,tcp,tls,udp,crypto",
    "analyzeduration": "1000000",  # in microseconds; the default of 5 s delays every connection
}
# PyAV's wheels, and some builds of Python, look for the authorities only where other systems keep them.
_DEBIAN_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_SILENT_SECONDS = 10.0  # after which a connection counts as lost
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0  # between attempts to connect
_POLL_SECONDS = 0.1


def open_video(
    source: Source, reconnect: float, insecure: bool, stopped: Callable[[], object] = lambda: False
) -> Frames:
    """Opens a video file, a stream or a camera.

    Args:
        reconnect: For how many seconds a live source that breaks off is tried again.
        insecure: Accepts any certificate from a server.
        stopped: Ends a live source once it is true, even while no frame comes.
    """
    if not reconnect >= 0:
        raise UserError(f"The time to reconnect must be 0 or more seconds, or inf, not {reconnect!r}.")
    if source.kind == "video":
        return Recording(open_file(source), source)
    connect = partial(_connect, source, insecure)
    container = connect()
    if source.kind == "stream" and _has_an_end(container):
        return Recording(container, source)
    return LiveStream(container, connect, source, reconnect, stopped)


def _connect(source: Source, insecure: bool) -> InputContainer:
    address, form, options = _camera(source) if source.kind == "camera" else _stream(source, insecure)
    try:
        return av.open(address, "r", form, container_options=options, timeout=_SILENT_SECONDS, **ANY_METADATA)
    except av.FFmpegError as error:
        reason, number = _reason(error.strerror), error.errno
    # Out here, since PyAV's exception holds the URL, and would travel on as the context of ours.
    remedy = "Check the address, the user name and the password, and that the server is running."
    if source.kind == "camera":
        remedy = "Check that it is plugged in, that no other program uses it, and that you may."
    elif number == errno.EIO and not insecure and address.startswith(("https", "rtsps")):  # FFmpeg says no more.
        reason = (
            "the TLS connection failed, most likely since its certificate is untrusted, expired or for another host"
        )
        remedy = (
            "To trust a certificate, name its PEM file in the environment variable SSL_CERT_FILE. On a network that "
            "you trust, --insecure (in Python, insecure=True) accepts any."
        )
    raise UserError(f"Cannot open {source}: {reason}. {remedy}")


def _stream(source: Source, insecure: bool) -> tuple[str, None, dict[str, str]]:
    """Returns the stream's address, no driver, and FFmpeg's options for it."""
    # Also for a URL without TLS, which may be redirected to one with it.
    options = _STREAM_OPTIONS | {"tls_verify": "0" if insecure else "1"}
    named = os.environ.get("SSL_CERT_FILE")
    if named and not Path(named).is_file() and not insecure and source.address.startswith(("https", "rtsps")):
        raise UserError(f"SSL_CERT_FILE names {named}, which is not a file. Name a PEM file there, or unset it.")
    authorities = ssl.get_default_verify_paths().cafile or _DEBIAN_AUTHORITIES  # SSL_CERT_FILE comes first.
    if Path(authorities).is_file():
        options["ca_file"] = authorities
    if source.address.startswith("rtsp"):
        options["rtsp_flags"] = "prefer_tcp"  # UDP loses packets, and with them frames.
    return source.address, None, options


def _reason(text: str | None) -> str:
    return "it does not answer" if text == "Immediate exit requested" else text or "it has ended"


def _camera(source: Source) -> tuple[str, str, dict[str, str]]:
    """Returns the camera's address, FFmpeg's driver for it on this system, and that driver's options."""
    number = source.address
    if sys.platform == "darwin":
        return f"{number}:none", "avfoundation", {"framerate": "30"}  # Few cameras offer the default of 29.97.
    if sys.platform == "win32":
        cameras = [one for one in av.device.enumerate_input_devices("dshow") if "video" in one.media_types]
        if not number.isdigit() or int(number) >= len(cameras):
            raise UserError(f"There is no {source}. Windows lists {len(cameras)}, which are numbered from 0.")
        return f"video={cameras[int(number)].name}", "dshow", {}
    return f"/dev/video{number}" if number.isdigit() else number, "v4l2", {}


def _has_an_end(container: InputContainer) -> bool:
    """Returns whether a URL leads to a recording, of which no frame may be dropped."""
    if container.format.name in ("rtsp", "hls", "dash"):
        return (container.duration or 0) > 0
    # Cameras announce a huge length for their endless series of JPEGs.
    has_length = (container.size or 0) > 0 and container.format.name != "mpjpeg"
    return has_length or any(stream.frames for stream in container.streams.video)


class LiveStream(Frames):
    """A camera or a live stream. A thread decodes it and keeps only the newest frame, so no delay builds up."""

    is_live = True

    def __init__(
        self,
        container: InputContainer,
        connect: Callable[[], InputContainer],
        source: Source,
        reconnect: float,
        stopped: Callable[[], object],
    ) -> None:
        super().__init__()
        self._connect, self._source, self._reconnect, self._stopped = connect, source, reconnect, stopped
        # Both threads count, and the summary reads while they do, so no key is added later.
        self.skipped.update({"damaged frame": 0, "late frame": 0})
        self._newest: deque[tuple[Any, float]] = deque(maxlen=1)
        self._arrived, self._closed = threading.Condition(), threading.Event()
        decoder = Decoder(container, source, self.skipped, self._closed.is_set)
        self.rate = decoder.rate
        self._failure: Exception | None = None
        self._began: float | None = None
        self._seconds = -1.0  # of the newest frame
        self._thread = threading.Thread(target=self._read, args=(decoder,), daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[Frame]:
        index, origin = 0, 0.0
        while not self._stopped():
            with self._arrived:
                self._arrived.wait_for(lambda: self._newest or self._failure, _POLL_SECONDS)
                newest = self._newest.pop() if self._newest else None
                if not newest and self._failure:
                    raise self._failure
            if newest:
                origin = origin if index else newest[1]  # The very first frames may have been late too.
                yield Frame(newest[0], index, newest[1] - origin)
                index += 1

    def close(self) -> None:
        self._closed.set()
        # A silent server holds the thread until its time is out; it then closes the connection by itself.
        self._thread.join(1)

    def _read(self, decoder: Decoder | None) -> None:
        lost_at, pause = None, _FIRST_PAUSE
        try:
            while True:
                if decoder:
                    with decoder.container:
                        if self._deliver(decoder, is_back=lost_at is not None):
                            lost_at, pause = None, _FIRST_PAUSE
                    reason = f"Lost {self._source}: {_reason(decoder.failure)}."
                if self._closed.is_set():
                    return
                if lost_at is None:
                    lost_at = time.monotonic()
                    if self._reconnect:
                        logger.warning(f"{reason} Trying to reconnect.")
                if time.monotonic() - lost_at >= self._reconnect:
                    raise UserError(
                        f"{reason} It was not back within {self._reconnect:g} s. To wait longer, give --reconnect "
                        "more seconds or inf (in Python, reconnect=)."
                    )
                if self._closed.wait(pause):
                    return
                pause = min(2 * pause, _LONGEST_PAUSE)
                try:
                    decoder = Decoder(self._connect(), self._source, self.skipped, self._closed.is_set)
                except UserError as error:
                    decoder, reason = None, str(error)
        except Exception as error:  # For the caller's thread to raise, which would otherwise wait for ever.
            with self._arrived:
                self._failure = error
                self._arrived.notify()

    def _deliver(self, decoder: Decoder, is_back: bool) -> bool:
        """Passes on the frames of one connection until it ends, and returns whether there was any."""
        offset, damaged = None, self.skipped["damaged frame"]
        # A series of JPEGs carries no times, and FFmpeg makes some up.
        has_clock = decoder.format not in ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")
        for image, seconds in decoder:
            self._began = self._began or time.monotonic()
            now = time.monotonic() - self._began
            if offset is None:
                # Joining between two key frames is no damage.
                self.skipped["damaged frame"] = damaged
                offset = (max(now, self._seconds + 1 / self.rate) if self._seconds >= 0 else 0) - seconds
                ahead = seconds - now
                if is_back:
                    logger.info(f"Reconnected to {self._source}.")
            # These come in segments of several seconds, of which only the last frames would be seen.
            early = seconds - ahead - now if decoder.format in ("hls", "dash") else 0
            if self._closed.wait(min(max(early, 0), _SILENT_SECONDS)):
                break
            self._seconds = seconds + offset if has_clock or self._seconds < 0 else max(now, self._seconds + 0.001)
            with self._arrived:
                self.skipped["late frame"] += len(self._newest)
                self._newest.append((image, self._seconds))
                self._arrived.notify()
        return offset is not None
