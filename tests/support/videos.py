"""Small videos, and a network camera on this machine's loopback address that serves them."""

import base64
import io
import re
import socket
import socketserver
import struct
import threading
from contextlib import suppress
from fractions import Fraction
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

av = pytest.importorskip("av")  # A machine that only runs the GPU check may lack it.

CASES = Path(__file__).parents[1] / "fixtures" / "video"
PASSWORD = "s3cr@t/word"
RATE = 50


def write_video(target, images, rate=10, codec="libx264", pix_fmt="yuv420p", prepare=None, form=None, **options):
    """Encodes BGR images. `prepare` may change the stream first, and `options` are the container's."""
    with av.open(target, "w", form, container_options=options) as container:
        stream = container.add_stream(codec, rate)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt = pix_fmt
        if prepare:
            prepare(stream)
        for at, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts, frame.time_base = at, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return target


def times_in(path):
    with av.open(path) as container:
        return [frame.time for frame in container.decode(video=0)]


def plain(level, count=1, size=(48, 64)):
    return [np.full((*size, 3), level, np.uint8)] * count


class Camera(socketserver.ThreadingTCPServer):
    """Streams one grey `level` for 30 s at most, behind a password: over RTSP, and as /mjpeg and /ts over HTTP.

    Any other HTTP path gives the bytes in `file`. With `tls`, a server's SSLContext, it speaks only TLS.
    """

    allow_reuse_address = True

    def __init__(self, level=60, port=0, size=(48, 64), file=b"", tls=None):
        super().__init__(("127.0.0.1", port), _Connection)
        self.level, self.size, self.file, self.port = level, size, file, self.server_address[1]
        self.stopped, self.frozen, self.sent = threading.Event(), threading.Event(), 0
        self.connections, self.tls, self.garbled = [], tls, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def get_request(self):
        connection, address = super().get_request()
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, address

    def url(self, path, password=PASSWORD):
        scheme, secret = "rtsp" if path == "rtsp" else "http", password.replace("/", "%2F")
        return f"{scheme}{'s' * bool(self.tls)}://admin:{secret}@127.0.0.1:{self.port}/{path}?pwd=s3cr"

    def stop(self):
        self.stopped.set()
        self.shutdown()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def __exit__(self, *_):
        self.stop()


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.request)
        with suppress(OSError):
            while request := b"".join(iter(lambda: self.rfile.readline().strip(b"\r\n") + b" ", b" ")).decode():
                method, path, protocol = request.split()[:3]
                if base64.b64encode(f"admin:{PASSWORD}".encode()).decode() not in request:
                    self.answer(request, 'WWW-Authenticate: Basic realm="camera"', status="401 Unauthorized")
                elif protocol.startswith("RTSP"):
                    self.rtsp(request, method)
                else:
                    self.http(path.partition("?")[0])
                if protocol.startswith("HTTP"):
                    return

    def answer(self, request, *headers, status="200 OK", body=b""):
        lines = [f"{request.split()[2]} {status}", *re.findall(r"CSeq: \d+", request), *headers]
        self.wfile.write("\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body)

    def ticks(self):
        for tick in range(30 * RATE):
            if self.server.stopped.wait(30 if self.server.frozen.is_set() else 1 / RATE):
                raise ConnectionAbortedError
            self.server.sent += 1
            yield tick

    def http(self, path):
        (image,) = plain(self.server.level, size=self.server.size)
        if path == "/mjpeg":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=next\r\n\r\n")
            Image.fromarray(image).save(jpeg := io.BytesIO(), "JPEG")
            part = b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
            for _ in self.ticks():
                body = bytes(jpeg.tell()) if self.server.garbled.is_set() else jpeg.getvalue()
                self.wfile.write(part % (len(body), body))
        elif path == "/ts":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            whole = write_video(io.BytesIO(), [image] * 6 * RATE, RATE, form="mpegts").getvalue()
            each = len(whole) // (6 * RATE)
            self.wfile.write(whole[: 2 * RATE * each])  # at once, for the client to probe
            for _, start in zip(self.ticks(), range(2 * RATE * each, len(whole), each), strict=False):
                self.wfile.write(whole[start : start + each])
        else:
            self.answer("GET / HTTP/1.0", body=self.server.file)

    def rtsp(self, request, method):
        if method == "DESCRIBE":
            description = "v=0\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
            self.answer(request, "Content-Type: application/sdp", body=description.encode())
            return
        self.answer(request, "Session: 1", "Transport: RTP/AVP/TCP;unicast;interleaved=0-1")
        if method == "PLAY":
            images = plain(self.server.level, size=self.server.size)
            units = write_video(io.BytesIO(), images, RATE, form="h264").getvalue().split(b"\0\0\1")[1:]
            numbers = count()
            for tick in self.ticks():
                for unit in units:
                    kind = 96 | 128 * (unit is units[-1])  # The marker ends a frame.
                    packet = struct.pack(">BBHII", 128, kind, next(numbers), tick * 90_000 // RATE, 1) + unit
                    self.wfile.write(b"$\0" + struct.pack(">H", len(packet)) + packet)
