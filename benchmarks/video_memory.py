"""The memory of `predict` over an hour of small frames, from a file and from a stream on the loopback address.

    python benchmarks/video_memory.py [--minutes 60] [file] [stream]

A stand-in for the network finds three boxes in each frame, so that decoding, drawing, H.264 and the JSON are what is
measured. The server sends each frame as soon as the last is taken, and hangs up after every five minutes of video.
"""

import argparse
import json
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import av
import numpy as np
import psutil
import torch
from loguru import logger

from yolox_distill import Detector, Exp
from yolox_distill.commands import predict
from yolox_distill.config.options import PredictOptions
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inference.sources import Source
from yolox_distill.precision import Precision

RATE, SIDE = 10, 64
FRAMES_IN_CONNECTION = 5 * 60 * RATE
READINGS = 6
BOXES = torch.tensor([[4, 16, 30, 40, 0.9, 0], [34, 30, 60, 60, 0.8, 1], [8, 48, 16, 56, 0.7, 0]])


def encode(target: Any, form: str, frames: int, pace: Callable[[], object] = lambda: None) -> None:
    with av.open(target, "w", form, container_options={"flush_packets": "1"}) as container:
        stream = container.add_stream("libx264", RATE, {"preset": "ultrafast", "tune": "zerolatency", "g": "30"})
        stream.codec_context.width = stream.codec_context.height = SIDE
        for at in range(frames):
            frame = av.VideoFrame.from_ndarray(np.full((SIDE * 3 // 2, SIDE), 16 + at % 200, np.uint8), "yuv420p")
            frame.pts = at
            container.mux(stream.encode(frame))
            pace()
        container.mux(stream.encode(None))


def serve(server: socket.socket, taken: threading.Semaphore, frames: int) -> None:
    """Serves twice the frames at most, since some are dropped."""
    for _ in range(2 * (frames // FRAMES_IN_CONNECTION + 1)):
        with suppress(OSError, av.FFmpegError), server.accept()[0] as client, client.makefile("wb", 0) as wire:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.recv(4096)
            wire.write(b"HTTP/1.0 200 OK\r\n\r\n")
            encode(wire, "mpegts", FRAMES_IN_CONNECTION, lambda: taken.acquire(timeout=1 / RATE))


def measure(kind: str, frames: int, folder: Path) -> None:
    process, taken, megabytes, seen = psutil.Process(), threading.Semaphore(0), [], 0

    def network(images: torch.Tensor) -> torch.Tensor:
        nonlocal seen
        seen += len(images)
        taken.release()
        if seen * READINGS >= frames * (len(megabytes) + 1):
            megabytes.append(process.memory_info().rss / 1e6)
        if kind == "stream" and seen == frames:
            signal.raise_signal(signal.SIGINT)
        return BOXES.expand(len(images), -1, -1)

    detector = Detector(network, ("cat", "dog"), (SIDE, SIDE), Precision.choose("cpu"))
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        mock.patch.object(predict, "open_detector", lambda *_: detector),
    ):
        if kind == "stream":
            threading.Thread(target=serve, args=(server, taken, frames), daemon=True).start()
            source = f"http://127.0.0.1:{server.getsockname()[1]}/"
        else:
            encode(source := str(folder / "hour.mp4"), "mp4", frames)
        options, start = PredictOptions(output=folder / kind, reconnect=10), time.process_time()
        summary, _ = predict.predict(Source.of(source), Path("stand-in"), RunConfig.of(Exp()), options)
    print(f"{kind}: {summary.splitlines()[-3]}, in {time.process_time() - start:.0f} s of CPU")
    readings = " ".join(f"{one:.1f}" for one in megabytes)
    print(f"  MB after each sixth: {readings}; once saved: {process.memory_info().rss / 1e6:.1f}")
    with av.open(next((folder / kind).glob("*.mp4"))) as video:
        stored = sum(packet.size > 0 for packet in video.demux())
    # Each entry is dropped as it is read, which leaves the memory as it was for the next measurement.
    with (folder / kind / predict.DETECTIONS_FILE).open() as file:
        listed = sum('"frame"' in line and bool(json.loads(line.rstrip(",\n"))) for line in file)
    print(f"  {stored} frames in the video, {listed} in the JSON")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=["stream", "file"], help="file or stream (default: both)")
    parser.add_argument("--minutes", type=float, default=60, help=f"of video, at {RATE} frames a second")
    args = parser.parse_args()
    logger.remove()
    with tempfile.TemporaryDirectory() as folder:
        for kind in args.kinds:
            measure(kind, round(args.minutes * 60 * RATE), Path(folder))


if __name__ == "__main__":
    main()
