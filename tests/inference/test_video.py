"""`Detector.stream` on folders, videos, streams and cameras."""

import runpy
import shutil
import ssl
import subprocess
import threading
import time
import traceback
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.inference.test_detector import CLASSES, patch_finder, red_patch
from tests.support.commands import CPU
from tests.support.videos import RATE, Camera, av, plain, times_in, write_video
from yolox_distill import Detector, UserError
from yolox_distill.inference import streams
from yolox_distill.inference.sources import Source
from yolox_distill.inference.video import VideoWriter


@pytest.fixture
def detector():
    return Detector(patch_finder, CLASSES, (64, 64), CPU, batch_size=2)


def frames_of(detector, source, **options):
    return [frame for frame, _ in detector.stream(source, **options)]


def test_a_folder_gives_each_readable_image_with_its_path(detector, tmp_path, logged):
    for name in ("a.png", "c.png", "d.png"):
        Image.fromarray(red_patch()[..., ::-1]).save(tmp_path / name)
    (tmp_path / "b.png").write_text("no image")
    seen = [(frame.index, frame.path.name, found.boxes.tolist()) for frame, found in detector.stream(tmp_path)]
    assert seen == [(at, f"{name}.png", [[40, 16, 120, 48]]) for at, name in enumerate("acd")]
    assert "b.png" in logged[0]


def test_a_call_on_many_frames_names_the_way_to_loop_over_them(detector, tmp_path):
    for source in (tmp_path, write_video(tmp_path / "a.mp4", plain(0)), "rtsp://me:s3cr@127.0.0.1/1"):
        with pytest.raises(UserError, match=r"detector\.stream") as error:
            detector(source)
        assert "s3cr" not in str(error.value)


@pytest.mark.parametrize(("turns", "mirrored"), [(0, False), (1, False), (2, False), (3, False), (0, True), (1, True)])
def test_a_phone_s_video_is_turned_upright(detector, tmp_path, turns, mirrored):
    # FFmpeg's tag asks for an anticlockwise turn, and then for the flip.
    stored = np.rot90(red_patch()[:, ::-1] if mirrored else red_patch(), -turns).copy()
    write_video(tmp_path / "a.mov", [stored] * 2, prepare=lambda one: one.set_display_rotation(90 * turns, mirrored))
    for frame, found in detector.stream(tmp_path / "a.mov"):
        assert frame.image.shape == (128, 256, 3) and found.boxes.tolist() == [[40, 16, 120, 48]]


@pytest.mark.parametrize(("name", "pix_fmt"), [("a.avi", "yuv420p"), ("a.mkv", "yuv420p10le"), ("a.ts", "yuv420p")])
def test_frames_that_are_stored_out_of_order_keep_their_times(detector, tmp_path, name, pix_fmt, logged):
    write_video(tmp_path / name, [plain(10 * at)[0] for at in range(20)], pix_fmt=pix_fmt)
    frames = frames_of(detector, tmp_path / name)
    assert [frame.seconds for frame in frames] == pytest.approx([at / 10 for at in range(20)])
    assert [frame.image.mean() for frame in frames] == pytest.approx(range(0, 200, 10), abs=4)
    assert not logged


def test_time_goes_on_through_joined_recordings(detector, tmp_path):
    path = write_video(tmp_path / "a.ts", plain(0, 5))
    path.write_bytes(2 * path.read_bytes())
    assert [frame.seconds for frame in frames_of(detector, path)] == pytest.approx([at / 10 for at in range(10)])


def test_a_repeated_stamp_does_not_delay_the_later_frames(detector, tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("mjpeg", 10, width=64, height=48, pix_fmt="yuvj420p")
        for tenth in (0, 1, 1, 3, 4, 4, 6):
            (packet,) = stream.encode(av.VideoFrame.from_ndarray(plain(0)[0], "bgr24"))
            packet.pts = packet.dts = tenth
            container.mux(packet)
    seconds = [frame.seconds for frame in frames_of(detector, tmp_path / "a.mkv")]
    assert seconds == pytest.approx([at / 10 for at in range(7)])


def test_the_colours_of_hd_video_are_read_by_its_own_matrix(detector, tmp_path):
    red = np.array([63, 102, 240], np.uint8)  # Y, Cb and Cr by BT.709, which BT.601 would read as 233, 0, 2
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=32, height=32, pix_fmt="yuv444p", colorspace=1)
        frame = av.VideoFrame.from_ndarray(np.tile(red[:, None, None], (1, 32, 32)), "yuv444p")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert frames_of(detector, tmp_path / "a.mp4")[0].image[9, 9].tolist() == pytest.approx([0, 0, 255], abs=4)


def test_a_title_that_is_not_utf_8_does_no_harm(detector, tmp_path):
    path = write_video(tmp_path / "a.avi", plain(0), prepare=lambda stream: stream.metadata.update(title="cafe"))
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert len(frames_of(detector, path)) == 1


def test_a_playlist_that_is_named_as_a_video_is_not_followed(detector, tmp_path):
    write_video(tmp_path / "other.mp4", plain(0))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UserError, match="Cannot read the video"):
        frames_of(detector, tmp_path / "a.mp4")


@pytest.mark.parametrize("live", [False, True])
def test_the_writer_keeps_gaps_and_fits_a_frame_of_another_size(tmp_path, live):
    with closing(VideoWriter(tmp_path / "a.mp4", 25, live=live)) as writer:
        for seconds, width in ((0, 64), (0.04, 64), (30, 100), (30.04, 64), (100_000, 64)):
            writer.write(Image.new("RGB", (width, 48)), seconds)
    assert times_in(tmp_path / "a.mp4") == pytest.approx([0, 0.04, 30, 30.04, 3630.04])


def test_a_recording_on_a_server_gives_every_frame_and_ends(detector, tmp_path):
    file = write_video(tmp_path / "a.mp4", plain(0, 40), Fraction(30), movflags="faststart").read_bytes()
    with Camera(file=file) as camera:
        assert len(frames_of(detector, camera.url("a.mp4"), reconnect=0)) == 40


@pytest.mark.slow
@pytest.mark.parametrize("path", ["rtsp", "mjpeg", "ts"])
def test_a_stream_survives_its_server_s_restart(detector, path, logged):
    frames = []
    with ExitStack() as stack:
        camera = stack.enter_context(Camera(level=60))
        for frame, _ in stack.enter_context(closing(detector.stream(camera.url(path), reconnect=20))):
            frames.append(frame)
            if frame.index == 2:
                camera.stop()
                time.sleep(0.4)  # The first attempts are refused.
                stack.enter_context(Camera(level=200, port=camera.port))
            if sum(one.image.mean() > 190 for one in frames) == 3:
                break
    assert frames[0].image.mean() < 70 and frames[0].seconds == 0
    assert all(earlier.seconds < later.seconds for earlier, later in pairwise(frames))
    assert "Trying to reconnect" in logged[0] and f"127.0.0.1:{camera.port}" in logged[1]
    assert "s3cr" not in "".join(logged)


def test_a_slow_loop_gets_the_newest_frame_and_leaves_no_thread(detector):
    before = set(threading.enumerate())
    with Camera() as camera, closing(detector.stream(camera.url("mjpeg"))) as results:
        first, _ = next(results)
        sent = camera.sent
        while camera.sent < sent + 20:
            time.sleep(0.01)
        second, _ = next(results)
        (reader,) = [one for one in set(threading.enumerate()) - before if "_read" in one.name]
    assert second.index == 1 and second.seconds - first.seconds > 5 / RATE
    reader.join(10)
    assert not reader.is_alive()


def test_the_thread_ends_while_a_server_sends_only_damaged_frames():
    before = set(threading.enumerate())
    with Camera() as camera:
        with closing(streams.open_video(Source.of(camera.url("mjpeg")), 0, False)) as frames:
            next(iter(frames))
            (reader,) = [one for one in set(threading.enumerate()) - before if "_read" in one.name]
            camera.garbled.set()
            while not frames.skipped["damaged frame"] and reader.is_alive():
                time.sleep(0.01)
        reader.join(5)
        assert frames.skipped["damaged frame"] and not reader.is_alive()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
@pytest.mark.parametrize("path", ["rtsp", "mjpeg"])
@pytest.mark.parametrize(
    ("host", "trusted", "insecure", "refusal"),
    [
        ("127.0.0.1", "own.pem", False, None),
        ("127.0.0.1", None, False, "certificate.*SSL_CERT_FILE.*--insecure"),
        ("127.0.0.2", "own.pem", False, "certificate"),
        ("127.0.0.1", "missing.pem", False, "not a file"),
        ("127.0.0.2", None, True, None),
    ],
)
def test_a_certificate_must_be_trusted_and_name_its_host(
    detector, tmp_path, monkeypatch, path, host, trusted, insecure, refusal
):
    monkeypatch.chdir(tmp_path)
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout own.key -out own.pem"
    names = ["-subj", "/CN=camera", "-addext", f"subjectAltName=IP:{host}"]
    subprocess.run([*words.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("own.pem", "own.key")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", trusted)
    with Camera(tls=tls) as camera, closing(detector.stream(camera.url(path), insecure=insecure)) as results:
        if refusal:
            with pytest.raises(UserError, match=refusal) as caught:
                next(results)
            assert "s3cr" not in str(caught.value) and caught.value.__context__ is None
        else:
            assert next(results)[0].image.mean() == pytest.approx(60, abs=4)


@pytest.mark.slow
def test_a_server_that_falls_silent_counts_as_lost(detector, monkeypatch):
    monkeypatch.setattr(streams, "_SILENT_SECONDS", 1)
    with Camera() as camera, pytest.raises(UserError, match="Lost http"):
        for _ in detector.stream(camera.url("mjpeg"), reconnect=0):
            camera.frozen.set()


@pytest.mark.parametrize("path", ["rtsp", "mjpeg"])
def test_a_wrong_password_stops_at_once_and_is_in_no_exception(detector, path):
    with Camera() as camera, pytest.raises(UserError, match=r"401 .* password") as caught:
        frames_of(detector, camera.url(path, "s3cr-wrong"))
    assert caught.value.__context__ is None and "s3cr" not in "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize(
    ("named", "shown"),
    [
        ("RTSP://me:s3@cr@localhost:554/1", "rtsp://localhost:554"),
        ("rtsp://localhost/user=me_password=s3cr_channel=1", "rtsp://localhost"),
        ("https://[::1]/video?token=s3cr", "https://[::1]"),
        (2, "camera 2"),
    ],
)
def test_a_source_is_named_without_its_secrets(named, shown):
    source = Source.of(named)
    assert str(source) == shown and "s3" not in repr(source) + source.file_name


def test_a_camera_is_live_and_a_file_of_its_number_wins(detector, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streams, "_camera", lambda _: ("color=red:size=64x48:duration=20,realtime", "lavfi", {}))
    with closing(detector.stream(0)) as results:
        assert [found.names for _, found in islice(results, 3)] == [("red",)] * 3
    (tmp_path / "0").mkdir()
    assert (Source.of("0").kind, Source.of(0).kind) == ("folder", "camera")


@pytest.mark.slow
def test_the_example_counts_what_crosses_its_line(detector, tmp_path):
    pytest.importorskip("supervision")
    images = np.zeros((40, 64, 128, 3), np.uint8)
    for at, image in enumerate(images[2:]):
        image[2:18, 10 + 2 * at : 40 + 2 * at, 2] = 255  # red, to the right
        image[24:40, 90 - 2 * at : 120 - 2 * at, 1] = 255  # green, to the left
        image[46:62, 4:34, 0] = 255  # blue, which stays
    example = runpy.run_path(Path(__file__).parents[2] / "examples/track_and_count.py")
    counts = example["count_crossings"](detector, write_video(tmp_path / "a.mp4", images))
    assert counts == {("red", "right"): 1, ("green", "left"): 1}
    found = detector(red_patch())
    converted = found.to_supervision()
    assert (converted.xyxy.tolist(), converted.class_id.tolist()) == ([[40, 16, 120, 48]], [2])
    assert (converted.confidence.tolist(), converted["class_name"].tolist()) == (found.scores.tolist(), ["red"])
