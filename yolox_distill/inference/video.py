"""Decoding and writing video with PyAV. Only what reads a video imports this."""

from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace, VideoReformatter
from loguru import logger
from numpy.typing import NDArray
from PIL import Image, ImageOps

from yolox_distill.errors import UserError
from yolox_distill.inference.frames import Frame, Frames
from yolox_distill.inference.sources import Source
from yolox_distill.text import counted

# A file's contents choose its demuxer, so a playlist that is named .mp4 could otherwise lead to other files.
_FILE_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,mpegvideo,m4v,h264,hevc,mjpeg,dhav",
}
# Older files' titles are often not UTF-8, which stops PyAV before version 19 unless it is told otherwise.
ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
# Other containers only let their duration be estimated.
_STATE_THEIR_LENGTH = ("mov", "matroska", "avi", "flv")
_USUAL_RATE = 25.0
_MOST_FAULTS_IN_A_ROW = 100
_TICKS = 90_000  # in a second of the written video
_LONGEST_FRAME = 3600 * _TICKS  # MP4 counts a frame's duration in 31 bits
_BT601, _BT709, _LIMITED_RANGE = 6, 1, 1  # FFmpeg's numbers for the colour tags


def open_file(source: Source) -> InputContainer:
    try:
        # The prefix keeps a file's name from being taken for a URL.
        return av.open(f"file:{source.address}", container_options=_FILE_OPTIONS, **ANY_METADATA)
    except av.FFmpegError as error:
        raise _unreadable(source, error.strerror if isinstance(error, OSError) else None) from error


def _unreadable(source: Source, reason: str | None = None) -> UserError:
    if reason:
        return UserError(f"Cannot read the video {source}: {reason}. Restore it, or your access to it.")
    return UserError(
        f"Cannot read the video {source}: it is empty, unfinished, damaged, without pictures or in an unknown codec. "
        "Convert it to H.264 in an .mp4 file."
    )


class Decoder:
    """The pictures of an open container, each with its time, as a player shows them. Damaged ones are skipped.

    They end once `closed` is true, even while a server sends nothing but sound or damaged frames.
    """

    def __init__(
        self,
        container: InputContainer,
        source: Source,
        skipped: Counter[str],
        closed: Callable[[], bool] = lambda: False,
    ) -> None:
        # Cover art is a video stream too.
        streams = [one for one in container.streams.video if not one.disposition & one.disposition.attached_pic]
        if not streams or streams[0].codec_context is None:
            container.close()
            raise _unreadable(source)
        self.container, self.stream, self._skipped, self._closed = container, streams[0], skipped, closed
        self.format = container.format.name.partition(",")[0]
        rate = float(self.stream.average_rate or self.stream.guessed_rate or 0)
        self.rate = rate if 0 < rate < _TICKS else _USUAL_RATE
        self.reached = 0.0  # the end of the latest packet of video or sound, in the container's seconds
        self.failure: str | None = None  # why reading ended early
        self._reformatter = VideoReformatter()

    def __iter__(self) -> Iterator[tuple[NDArray[np.uint8], float]]:
        tick, start = float(self.stream.time_base or 0), self.stream.start_time
        origin = None if start is None or self.format == "avi" else start * tick
        last, last_stamp = None, None
        for frame in self._intact():
            # AVI stores only the order of decoding.
            stamp = frame.dts if self.format == "avi" else frame.pts
            seconds = None if stamp is None or origin is None else stamp * tick - origin
            # Joined recordings start their clocks anew, and raw streams have none.
            if seconds is None or (seconds < 0 if last is None else seconds <= last):
                seconds = 0.0 if last is None else last + 1 / self.rate
                # A stamp that is only repeated is no new clock, and must not delay all later frames.
                if stamp is not None and (last_stamp is None or stamp < last_stamp):
                    origin = stamp * tick - seconds
            if last is None:
                matrix = _display_matrix(frame)
            last, last_stamp = seconds, last_stamp if stamp is None else stamp
            yield _upright(self._pixels(frame), *matrix), seconds

    def _intact(self) -> Iterator[av.VideoFrame]:
        # One packet at a time, without frame threads: with them, FFmpeg loses frames around a damaged one.
        for packet in self._packets():
            try:
                frames = self.stream.codec_context.decode(packet)
            except av.FFmpegError:
                self._skipped["damaged frame"] += packet is not None
                continue
            for frame in frames:
                if frame.is_corrupt:
                    self._skipped["damaged frame"] += 1
                else:
                    yield frame

    def _packets(self) -> Iterator[Any]:
        """Yields the video's packets, reading on after damage, and then None, which empties the decoder."""
        faults, index = 0, self.stream.index
        while True:
            try:
                for packet in self.container.demux(self.stream, *self.container.streams.audio):
                    if self._closed():
                        return
                    if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                        self.reached = max(self.reached, (stamp + (packet.duration or 0)) * float(packet.time_base))
                    if packet.size and packet.stream_index == index:
                        faults = 0
                        yield packet
            except av.FFmpegError as error:
                faults += 1
                if isinstance(error, av.InvalidDataError) and faults < _MOST_FAULTS_IN_A_ROW:
                    continue
                self.failure = error.strerror
            yield None
            return

    def _pixels(self, frame: av.VideoFrame) -> NDArray[Any]:
        """Returns BGR pixels that are square, since the network has learnt objects in their true shape."""
        shape = float(self.stream.sample_aspect_ratio or 1)
        width, height = round(frame.width * max(shape, 1)), round(frame.height / min(shape, 1))
        converted = self._reformatter.reformat(frame, width, height, "bgr24", threads=1)
        # The decoder's own buffer may be the reference of the next frame, or a camera's memory.
        return converted.to_ndarray().copy() if converted is frame else converted.to_ndarray()


def _display_matrix(frame: av.VideoFrame) -> list[int]:
    """Returns a, b, c and d, by which a player moves the pixel at x, y to ax + cy, bx + dy."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    return [1, 0, 0, 1] if stored is None else np.frombuffer(bytes(stored), np.int32)[[0, 1, 3, 4]].tolist()


def _upright(pixels: NDArray[Any], a: int, b: int, c: int, d: int) -> NDArray[np.uint8]:
    if abs(b) > abs(a):
        pixels, a, d = cv2.transpose(pixels), c, b
    if a < 0 or d < 0:
        pixels = cv2.flip(pixels, -1 if a < 0 and d < 0 else int(a < 0))
    return np.ascontiguousarray(pixels)


class Recording(Frames):
    """A video that has an end, on a disk or a server. Every intact frame is delivered."""

    def __init__(self, container: InputContainer, source: Source) -> None:
        super().__init__()
        self._source, self._decoder = source, Decoder(container, source, self.skipped)
        self.rate, stream = self._decoder.rate, self._decoder.stream
        self._seconds = (container.duration or 0) / av.time_base
        if self._decoder.format == "avi":  # whose duration FFmpeg shortens to fit a file that is cut off
            self._seconds = stream.frames * float(stream.time_base or 0)
        self.total = round(self._seconds * self.rate) or None

    def __iter__(self) -> Iterator[Frame]:
        decoder, index = self._decoder, -1
        for index, (image, seconds) in enumerate(decoder):
            yield Frame(image, index, seconds)
        if index < 0:
            raise _unreadable(self._source)
        if damaged := self.skipped["damaged frame"]:
            logger.warning(f"Skipped {counted(damaged, 'damaged frame')} of {self._source}.")
        missing = self._seconds - decoder.reached if decoder.format in _STATE_THEIR_LENGTH else 0
        is_shorter = missing > max(2.5 / self.rate, self._seconds / 50)
        self.is_cut_short = is_shorter or bool(decoder.failure)
        if is_shorter:
            logger.warning(f"{self._source} is cut short after {decoder.reached:.1f} of its {self._seconds:.1f} s.")
        elif decoder.failure:
            logger.warning(f"{self._source} cannot be read beyond {seconds:.1f} s: {decoder.failure}.")

    def close(self) -> None:
        self._decoder.container.close()


class VideoWriter:
    """Writes an .mp4 file that browsers play: H.264 in 8-bit 4:2:0. Each frame keeps its time.

    A `live` one is written in fragments, so that it needs no index in memory, and plays even if the process is killed.
    """

    def __init__(self, path: Path, rate: float, *, live: bool = False) -> None:
        flags = "frag_keyframe+empty_moov+default_base_moof+skip_trailer" if live else "faststart"
        options = {"movflags": flags} | ({"frag_duration": "1000000", "flush_packets": "1"} if live else {})
        self._container = av.open(f"file:{path}", "w", "mp4", container_options=options)
        self._rate, self._live = Fraction(rate).limit_denominator(1001) or Fraction(1), live
        self._reformatter = VideoReformatter()
        self._stream: av.VideoStream | None = None
        self._last, self._left_out = -1, 0  # in ticks

    def write(self, picture: Image.Image, seconds: float) -> None:
        """Adds a frame. One of another size than the first is scaled to fit."""
        if self._stream is None:
            self._size = picture.size
            self._stream = self._add_stream(*(side + side % 2 for side in picture.size))
        pixels = np.asarray(picture if picture.size == self._size else ImageOps.pad(picture, self._size))
        if pixels.shape[0] % 2 or pixels.shape[1] % 2:  # 4:2:0 needs even sides
            pixels = np.pad(pixels, ((0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)), mode="edge")
        frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"), format="yuv420p", dst_colorspace=Colorspace.ITU601, threads=1
        )
        self._left_out = max(self._left_out, round(seconds * _TICKS) - self._last - _LONGEST_FRAME)
        self._last = max(round(seconds * _TICKS) - self._left_out, self._last + 1)
        frame.pts, frame.time_base = self._last, Fraction(1, _TICKS)
        self._mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            if self._stream is not None:
                self._mux(self._stream.encode(None))

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = round(_TICKS / self._rate)  # which counts only for the last frame
            self._container.mux(packet)

    def _add_stream(self, width: int, height: int) -> av.VideoStream:
        # Without B-frames, whose reordering shifts the end of a video of variable rate.
        options = {"preset": "veryfast", "crf": "21", "bf": "0"} | ({"tune": "zerolatency"} if self._live else {})
        try:
            stream = self._container.add_stream("libx264", self._rate, options)
            assert isinstance(stream, av.VideoStream)
            codec = stream.codec_context
            codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
            codec.time_base = stream.time_base = Fraction(1, _TICKS)
            # Browsers and players guess differently where these are not stated.
            codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE
            codec.color_primaries = codec.color_trc = _BT709
            self._container.start_encoding()
        except (ValueError, av.error.ExternalError) as error:
            raise UserError(
                f"PyAV cannot write H.264 of {width}x{height} px. Install its wheel from PyPI, which has libx264; "
                "scale a video down that is wider than 16,384 px; or pass --no-pictures."
            ) from error
        return stream
