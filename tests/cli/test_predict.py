"""`predict` and `label`, with a network whose detections are known."""

import json
import shutil
import signal
import threading
import weakref
from fractions import Fraction

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

from tests.support.videos import CASES, Camera, av, plain, times_in, write_video
from tests.test_atomic import disk_full_after
from yolox_distill.checkpoint.contents import ModelInfo, save_checkpoint
from yolox_distill.cli import main
from yolox_distill.data.formats.recognition import recognise
from yolox_distill.data.unlabeled import image_files
from yolox_distill.inference import streams
from yolox_distill.inference.detector import Detector
from yolox_distill.models.network import Architecture

CLASSES = ("кошка", "[bold]chien é")
# Four anchors of stride 32 each see a box of one stride around their own corner, clipped to the 64 px input.
BOXES = [[0, 0, 16, 16], [0, 16, 16, 32], [16, 0, 32, 16], [16, 16, 32, 32]]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """It finds BOXES, of the second class and with a score of 0.5 * 0.75, in any image."""
    architecture = Architecture(0.33, 0.0625, False, 2)
    network = architecture.build()
    head = network.head
    with torch.no_grad():
        for layer in (*head.reg_preds, *head.obj_preds, *head.cls_preds):
            layer.weight.zero_()
            layer.bias.fill_(-20)
        head.reg_preds[2].bias.zero_()
        head.obj_preds[2].bias.zero_()
        head.cls_preds[2].bias[1] = np.log(3)
    path = tmp_path_factory.mktemp("model") / "known.pth"
    save_checkpoint(path, network, ModelInfo(architecture, classes=CLASSES, test_size=(64, 64)))
    return path


@pytest.fixture
def run(checkpoint, capsys, tmp_path, monkeypatch):
    """Runs a command in a scratch folder, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def command(name, *words, status=0):
        model = ["-c", checkpoint] if name in ("predict", "label") and "--teacher" not in words else []
        with pytest.raises(SystemExit) as stop:
            main([name, *map(str, (*model, *words))])
        printed = "".join(capsys.readouterr())
        assert stop.value.code == status, printed
        assert printed.count("error: ") == (status in (1, 2))
        return printed

    return command


def photos(folder, *names, size=(128, 128), **options):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, (200, 40, 40)).save(folder / name, **options)
    return folder


def video(path, frames=10, size=(128, 96)):
    """Frame n has a red of 20 * n."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12.5, size)
    for index in range(frames):
        writer.write(np.full((*size[::-1], 3), (0, 0, 20 * index), np.uint8))
    writer.release()
    return path


def frames_of(path):
    capture = cv2.VideoCapture(str(path))
    frames = []
    while (read := capture.read())[0]:
        frames.append(read[1])
    return frames, capture.get(cv2.CAP_PROP_FPS)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def signal_in_batch(monkeypatch, number, batch):
    detect, calls = Detector.__call__, []

    def interrupted(self, images):
        calls.append(images)
        if len(calls) == batch:
            signal.raise_signal(number)
        return detect(self, images)

    monkeypatch.setattr(Detector, "__call__", interrupted)


def test_an_image_gets_its_boxes_in_its_own_pixels_and_a_picture(run, tmp_path):
    photos(tmp_path, "a.png")
    assert "[bold]chien é" in run("predict", "a.png")
    folder = tmp_path / "YOLOX_outputs/predict/a.png"
    coco = COCO(folder / "detections.json")
    assert [category["name"] for category in coco.cats.values()] == list(CLASSES)
    assert sorted(entry["bbox"] for entry in coco.anns.values()) == (2 * np.array(BOXES)).tolist()
    assert {(entry["category_id"], entry["score"]) for entry in coco.anns.values()} == {(2, 0.375)}
    picture = Image.open(folder / "a.png")
    assert picture.getpixel((120, 120)) == (200, 40, 40) != picture.getpixel((96, 80))


def test_a_folder_keeps_its_tree_names_and_formats(run, tmp_path):
    suffixes = ("jpg", "JPEG", "jfif", "png", "bmp", "webp", "tif", "gif", "ppm", "jp2", "mpo", "pbm", "pnm")
    names = [*(f"a.{suffix}" for suffix in suffixes), "день 1/a.jpg", "день 1/100%d/a.jpg", f"{'n' * 250}.png"]
    source = photos(tmp_path / "写真", *names)
    (source / "broken.jpg").write_bytes(b"no image")
    printed = run("predict", source, "--output", "out", "-b", 5)
    assert "64 objects in 16 images; 1 unreadable file skipped" in printed
    document = json.loads((tmp_path / "out/detections.json").read_text())
    assert sorted(image["file_name"] for image in document["images"]) == sorted(names)
    assert document["info"]["unreadable"] == [str(source / "broken.jpg")]
    for name in names:
        assert Image.open(tmp_path / "out" / name).format == Image.open(source / name).format


def test_a_rotated_photo_comes_out_upright(run, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photos(tmp_path, "a.jpg", size=(128, 80), exif=exif)
    run("predict", "a.jpg", "--output", "out")
    coco, picture = COCO(tmp_path / "out/detections.json"), Image.open(tmp_path / "out/a.jpg")
    assert (coco.imgs[1]["width"], coco.imgs[1]["height"]) == picture.size == (80, 128)
    assert [32, 32, 48, 64] in [entry["bbox"] for entry in coco.anns.values()]
    assert 0x0112 not in picture.getexif()


def test_results_inside_the_source_are_never_read_as_input(run, tmp_path):
    photos(tmp_path, "a.jpg", "sub/b.jpg")
    for words in ([], ["--output", "sub/out"], ["--output", "sub/out"], []):
        assert "in 2 images" in run("predict", ".", *words)
    assert image_files(tmp_path) == [tmp_path / "a.jpg", tmp_path / "sub/b.jpg"]


def test_results_that_are_not_named_never_replace_earlier_ones(run, tmp_path):
    photos(tmp_path, "a/images/1.jpg", size=(64, 64))
    photos(tmp_path, "b/images/1.jpg", size=(96, 96))
    run("predict", "a/images")
    before = contents(tmp_path)
    run("predict", "b/images", "--font", "b/images/1.jpg", status=1)  # which takes no number
    assert "images-2" in run("predict", "b/images")
    assert before.items() <= contents(tmp_path).items()
    results = tmp_path / "YOLOX_outputs/predict"
    assert {one.name: Image.open(one / "1.jpg").width for one in results.iterdir()} == {"images": 64, "images-2": 96}
    run("predict", "b/images", "--overwrite")
    assert Image.open(results / "images/1.jpg").width == 96


def test_labels_that_are_not_named_never_replace_earlier_ones(run, tmp_path):
    photos(tmp_path, "in/a.jpg")
    (tmp_path / "model_labels.json").write_text("corrected")
    assert "check-data model_labels-2.json" in run("label", "in")
    assert (tmp_path / "model_labels.json").read_text() == "corrected"
    assert len(COCO(tmp_path / "model_labels-2.json").imgs) == 1


def test_among_other_files_only_those_with_the_mark_of_predict_are_replaced(run, tmp_path):
    photos(tmp_path, "in/a.jpg", "in/a.png", "in/a.webp", "in/a.tif", "other/b.jpg")
    for _ in range(2):
        run("predict", "in", "--output", "other")
    run("label", "in", "--output", "other/detections.json", "--overwrite")
    assert "detections.json exists" in run("predict", "in", "--output", "other", status=1)
    photos(tmp_path, "other/a.png")
    assert "a.png exists" in run("predict", "in", "--output", "other", status=1)
    run("predict", "in", "--output", "other", "--overwrite")
    assert "would replace the input" in run("predict", "in", "--output", "in", "--overwrite", status=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict in --output in", "would replace the input"),
        ("predict in/a.jpg --output in", "would replace the input"),
        ("predict in --output link", "would replace the input"),
        ("predict in --output in/sub", "mix with its files"),
        ("predict in --output other", "other/a.jpg exists"),
        ("predict in/a.jpg other/a.jpg", "second source"),
        ("predict missing.jpg", "There is no missing.jpg"),
        ("predict labels.json", "not named as an image or a video"),
        ("predict bad", "None of the 2 images"),
        ("predict bad/a.jpg", "Cannot read the image"),
        ("predict bad/a.mp4", "Cannot read the video"),
        ("predict in --conf 30", "test_conf must be"),
        ("predict in --font labels.json", "not a font"),
        ("label in --output labels.json", "--overwrite"),
        ("label in --output in/a.jpg --overwrite", "must end in .json"),
        ("label in/a.jpg", "not a folder"),
        ("label bad --output labels.json --overwrite", "None of the 2 images"),
        ("label in -c yolox-s", "one teacher"),
        ("label in --teacher hf:a/b --nms 0.5", "--nms does not apply"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(run, tmp_path, words, message):
    photos(tmp_path, "in/a.jpg", "in/sub/b.jpg", "other/a.jpg")
    (tmp_path / "link").symlink_to("in")
    (tmp_path / "bad").mkdir()
    for name in ("bad/a.jpg", "bad/b.png", "bad/a.mp4", "labels.json"):
        (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    assert message in run(*words.split(), status=1)
    assert contents(tmp_path) == before


def test_the_words_of_yolox_demo_and_a_threshold(run, tmp_path):
    photos(tmp_path, "a.jpg")
    words = ["image", "--path", "a.jpg", "--save_result", "--output", "out", "--no-pictures", "--conf"]
    assert "4 objects" in run("predict", *words, 0.37)
    assert "0 objects in 1 image" in run("predict", *words, 0.38)
    assert not COCO(tmp_path / "out/detections.json").anns
    assert not (tmp_path / "out/a.jpg").exists()


def test_a_video_keeps_its_frames_colours_and_rate(run, tmp_path):
    run("predict", video(tmp_path / "vidéo 猫.avi"), "--output", "вывод", "-b", 4)
    frames, rate = frames_of(tmp_path / "вывод/vidéo 猫.mp4")
    assert rate == 12.5
    np.testing.assert_allclose([frame[90, 120] for frame in frames], [(0, 0, 20 * n) for n in range(10)], atol=8)
    assert frames[0][80, 96].max() > 100  # a box's edge
    coco = COCO(tmp_path / "вывод/detections.json")
    assert [(image["frame"], image["seconds"]) for image in coco.imgs.values()][-2:] == [(8, 0.64), (9, 0.72)]
    assert len(coco.anns) == 40


def test_a_video_that_is_cut_short_is_reported(run, tmp_path):
    path = video(tmp_path / "a.avi", frames=12)
    path.write_bytes(path.read_bytes()[:-2500])
    assert "cut short after 0.3 of its 1.0 s" in run("predict", path, "--no-pictures", "--output", "out")
    assert not json.loads((tmp_path / "out/detections.json").read_text())["info"]["complete"]


def test_damaged_frames_are_skipped_and_counted(run, tmp_path):
    printed = run("predict", CASES / "damaged-frame.mp4", "--output", "out")
    document = json.loads((tmp_path / "out/detections.json").read_text())
    kept, damaged = len(document["images"]), document["info"]["damaged_frames"]
    assert kept == len(times_in(tmp_path / "out/damaged-frame.mp4")) >= 25 and kept + damaged == 30
    assert f"warning: Skipped {damaged} damaged" in printed


def test_a_trimmed_video_is_whole(run):
    printed = run("predict", CASES / "trimmed-video.mp4", "--no-pictures")
    assert "in 15 frames" in printed and "warning" not in printed


def test_a_variable_rate_is_kept_in_the_json_and_the_video(run, tmp_path):
    assert "warning" not in run("predict", CASES / "variable-rate.mp4", "--output", "out")
    in_json = [image["seconds"] for image in COCO(tmp_path / "out/detections.json").imgs.values()]
    assert (len(in_json), in_json[20], in_json[29]) == (30, 2.0, 6.5)
    assert times_in(tmp_path / "out/variable-rate.mp4") == pytest.approx(in_json)


def test_wide_pixels_become_square(run, tmp_path):
    run("predict", CASES / "wide-pixels.mp4", "--output", "out")
    image = COCO(tmp_path / "out/detections.json").imgs[1]
    assert frames_of(tmp_path / "out/wide-pixels.mp4")[0][0].shape[:2] == (image["height"], image["width"])
    assert Fraction(image["width"], image["height"]) == Fraction(16, 9)


def test_any_rate_and_size_become_h264_for_browsers_with_the_speed_of_each_stage(run, tmp_path):
    source = write_video(tmp_path / "a:b.mp4", plain(90, 6, (45, 63)), Fraction(119947, 1000), pix_fmt="yuv444p")
    printed = run("predict", source.name, "--output", "out")
    assert all(f" {stage} " in printed for stage in ("reading", "resizing", "network", "NMS", "drawing", "writing"))
    result = tmp_path / "out" / source.name
    with av.open(result) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.height, codec.width) == ("h264", "yuv420p", 46, 64)
    assert times_in(result) == pytest.approx([at / 119.947 for at in range(6)], abs=1e-4)
    assert result.read_bytes().index(b"moov") < result.read_bytes().index(b"mdat")


def test_tags_can_be_turned_off(run, tmp_path):
    photos(tmp_path, "a.png", size=(640, 400))
    colours = []
    for flags in ([], ["--no-tags"]):
        run("predict", "a.png", "--output", "out", *flags)
        colours.append(len(Image.open(tmp_path / "out/a.png").getcolors(10_000)))
    assert colours[0] > colours[1] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "status"), [(0.2, 1), (30, 130)], ids=["given up", "interrupted"])
def test_a_stream_that_stays_away_leaves_its_results_and_no_password(run, tmp_path, monkeypatch, seconds, status):
    detect, interrupt = Detector.__call__, threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])

    def detect_and_stop_the_server(self, images):
        if not camera.stopped.is_set():
            camera.stop()
            if status == 130:
                interrupt.start()
        return detect(self, images)

    monkeypatch.setattr(Detector, "__call__", detect_and_stop_the_server)
    with Camera() as camera:
        printed = run("predict", camera.url("mjpeg"), "--reconnect", seconds, status=status)
    folder = tmp_path / f"YOLOX_outputs/predict/http-127.0.0.1-{camera.port}"
    assert len(times_in(folder / "stream.mp4")) == len(COCO(folder / "detections.json").imgs) > 0
    assert ("not back within 0.2 s" in printed) == (status == 1)
    assert "s3cr" not in printed + repr(contents(tmp_path))


def test_any_error_leaves_what_a_stream_gave_until_then(run, tmp_path, monkeypatch):
    detect, calls = Detector.__call__, []

    def detect_thrice(self, images):
        calls.append(1)
        return detect(self, images) if len(calls) <= 3 else 1 / 0

    monkeypatch.setattr(Detector, "__call__", detect_thrice)
    with Camera() as camera, pytest.raises(ZeroDivisionError):
        run("predict", camera.url("mjpeg"), "--output", "out", "--insecure")
    coco = COCO(tmp_path / "out/detections.json")
    assert len(times_in(tmp_path / "out/stream.mp4")) == len(coco.imgs) == 3 and not coco.dataset["info"]["complete"]


def test_a_full_disk_leaves_the_video_of_a_stream(run, tmp_path):
    with Camera() as camera, disk_full_after(3000):
        run("predict", camera.url("mjpeg"), "--output", "out", status=1)
    assert frames_of(tmp_path / "out/stream.mp4")[0]


@pytest.mark.parametrize(
    "words",
    [
        "predict rtsp://me:s3cr/t@127.0.0.1/1",
        "predict rtsp://me:12/s3cr@127.0.0.1/1",
        "predict rtsp://me:s3cr",
        "predict ftp://me:s3cr@127.0.0.1/1",
        "predict me:s3cr@127.0.0.1/1",
        "predict . rtsp://me:s3cr@127.0.0.1/1",
        "predict rtsp://me:s3cr@127.0.0.1/1 --path .",
        "label rtsp://me:s3cr@127.0.0.1/1?password=s3cr",
    ],
)
def test_a_mistyped_url_is_refused_unopened_and_its_password_not_repeated(run, monkeypatch, words):
    monkeypatch.delattr(streams, "_connect")
    assert "s3cr" not in run(*words.split(), status=1 if words.startswith("predict") else 2)


def test_yolox_s_webcam_mode_names_the_camera(run, monkeypatch, tmp_path):
    monkeypatch.setattr(streams, "_camera", lambda source: (str(tmp_path / source.address), None, {}))
    assert "Cannot open camera 3" in run("predict", "webcam", "--camid", 3, status=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_video_plays_and_matches_its_detections(run, tmp_path, monkeypatch, number):
    signal_in_batch(monkeypatch, number, batch=2)
    handler = signal.getsignal(number)
    assert "Stopped early" in run("predict", video(tmp_path / "a.avi"), "--output", "out", "-b", 3, status=128 + number)
    coco = COCO(tmp_path / "out/detections.json")
    assert len(frames_of(tmp_path / "out/a.mp4")[0]) == len(coco.imgs) == 6
    assert coco.dataset["info"]["complete"] is False
    assert signal.getsignal(number) == handler


@pytest.mark.parametrize(
    ("output", "first"), [("in/labels.json", "a.jpg"), ("labels.json", "in/a.jpg"), ("else/labels.json", None)]
)
def test_labels_are_a_dataset_wherever_they_lie(run, tmp_path, output, first):
    source = photos(tmp_path / "in", "a.jpg", "a.png", "день/a.jpg")
    (tmp_path / "else").mkdir()
    run("label", "in", "--conf", 0.3, "--output", output)
    document = json.loads((tmp_path / output).read_text())
    assert document["images"][0]["file_name"] == (first or str(source / "a.jpg"))
    assert document["info"]["description"].startswith("Model-labelled by")
    layout = recognise(tmp_path / output, None, {})
    assert layout.classes == CLASSES
    assert layout.readers["train"]().paths == [str(source / name) for name in ("a.jpg", "a.png", "день/a.jpg")]


def test_a_namesake_in_a_train_folder_does_not_take_an_images_labels(run, tmp_path):
    source = photos(tmp_path / "in", "a.jpg", "train/a.jpg")
    run("label", "in", "--conf", 0.3, "--output", "in/labels.json")
    paths = recognise(source / "labels.json", None, {}).readers["train"]().paths
    assert paths == [str(source / "a.jpg"), str(source / "train/a.jpg")]


@pytest.mark.slow
def test_check_data_and_train_read_the_labels(run, checkpoint, tiny_data, tiny_overrides, tmp_path):
    (tmp_path / "in").mkdir()
    for at, file in enumerate(image_files(tiny_data)[:8]):
        shutil.copy(file, tmp_path / "in" / f"{at}{file.suffix}")
    run("label", "in", "--teacher", checkpoint, "--threshold", 0.3, "--fp16")
    run("check-data", "model_labels.json", "--json", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert sum(split["boxes"] for split in report["splits"].values()) == 32
    run("train", "-n", "yolox-s", *tiny_overrides, "max_epoch", 1, "data_dir", "model_labels.json")
    assert Detector.load(tmp_path / "runs/run/latest_ckpt.pth").classes == CLASSES


def test_interrupted_labels_are_kept_apart_from_earlier_ones(run, tmp_path, monkeypatch):
    photos(tmp_path / "in", "a.jpg", "b.jpg", "c.jpg")
    (tmp_path / "model_labels.json").write_text("earlier")
    signal_in_batch(monkeypatch, signal.SIGINT, batch=1)
    run("label", "in", "--overwrite", "-b", 2, status=130)
    assert (tmp_path / "model_labels.json").read_text() == "earlier"
    assert len(COCO(tmp_path / "model_labels.json.partial").imgs) == 2


@pytest.mark.parametrize("home", ["images", "images/default"])
def test_labels_in_coco_s_layout_name_their_images_as_datumaro_does(run, tmp_path, home):
    source = photos(tmp_path / "task" / home, "a.jpg", "day 1/b.jpg")
    output = tmp_path / "task/annotations/instances_default.json"
    assert "warning" not in run("label", source, "--conf", 0.3, "--output", output)
    assert [image["file_name"] for image in json.loads(output.read_text())["images"]] == ["a.jpg", "day 1/b.jpg"]
    paths = recognise(tmp_path / "task", None, {}).readers["train"]().paths
    assert paths == [str(source / "a.jpg"), str(source / "day 1/b.jpg")]


def test_labels_in_coco_s_layout_warn_of_images_elsewhere(run, tmp_path):
    photos(tmp_path / "in", "a.jpg")
    assert str(tmp_path / "images") in run("label", "in", "--output", "annotations/instances_default.json")


@pytest.mark.parametrize("name", ["predict", "label"])
def test_large_images_are_not_held_a_whole_batch_at_a_time(run, tmp_path, monkeypatch, name):
    photos(tmp_path / "in", *(f"{number}.jpg" for number in range(9)))
    decoded, most_alive = [], []

    def read_40_megapixels(_):
        image = np.zeros((5000, 8000, 3), np.uint8)  # never written, so it takes no memory
        decoded.append(weakref.ref(image))
        most_alive.append(sum(earlier() is not None for earlier in decoded))
        return image

    monkeypatch.setattr("yolox_distill.inference.frames.read_image", read_40_megapixels)
    assert "in 9 images" in run(name, "in", *["--no-pictures"] * (name == "predict"))
    assert max(most_alive) == 2


@pytest.mark.parametrize("source", ["a.jpg", "a.png", "a.avi"])
def test_a_full_disk_fails_the_command_and_spoils_no_earlier_result(run, tmp_path, source):
    video(tmp_path / source) if source == "a.avi" else photos(tmp_path, source)
    run("predict", source, "--output", "out")
    before = contents(tmp_path)
    with disk_full_after(700):
        assert "Make room" in run("predict", source, "--output", "out", status=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["predict", "label"])
def test_a_format_that_cannot_be_decoded_is_named(run, tmp_path, name):
    photos(tmp_path / "in", "a.jpg", "converted.heic", format="JPEG")
    for file in ("phone.heic", "phone.renamed.jpg"):
        (tmp_path / "in" / file).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64))
    printed = run(name, "in")
    assert "in 2 images; 2 unreadable files skipped" in printed
    assert len([line for line in printed.splitlines() if "phone." in line and "HEIC" in line]) == 2
    assert "HEIC" in run("predict", "in/phone.heic", status=1)


def test_nms_across_classes_reaches_the_detector(run, tmp_path, monkeypatch):
    seen, detect = [], Detector._detect
    monkeypatch.setattr(
        Detector, "_detect", lambda self, *args: seen.append(self.class_agnostic) or detect(self, *args)
    )
    for flags in ([], ["--class-agnostic"]):
        run("predict", photos(tmp_path / "in", "a.jpg"), "--no-pictures", *flags)
    assert seen == [False, True]
