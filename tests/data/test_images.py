import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.scene import write
from yolox_distill.data import images
from yolox_distill.data.dataset import open_dataset
from yolox_distill.data.images import UnreadableImage, read_header, read_image, why_one_colour
from yolox_distill.errors import UserError

NOISE = np.random.default_rng(0).integers(256, size=(48, 80, 3), dtype=np.uint8)


def saved(path, image=None, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    (image or Image.fromarray(NOISE)).save(path, **options)
    return str(path)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"orientation": 6}])
def test_a_jpeg_has_the_pixels_that_opencv_reads(tmp_path, options):
    path = saved(tmp_path / "a.jpg", **options)
    assert np.array_equal(read_image(path), cv2.imread(path))


@pytest.mark.parametrize("suffix", ["png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_agrees_with_pillow(tmp_path, suffix, orientation):
    path = saved(tmp_path / f"снимок.{suffix}", orientation=orientation, lossless=True)
    with Image.open(path) as image:
        upright = np.array(ImageOps.exif_transpose(image))[..., ::-1]
    assert np.array_equal(read_image(path), upright)
    assert read_header(path).upright == upright.shape[:2]


def test_the_declared_size_tells_which_way_the_image_lies(tmp_path):
    path = saved(tmp_path / "a.png", orientation=6)
    assert np.array_equal(read_image(path, (48, 80)), NOISE[..., ::-1])
    assert np.array_equal(read_image(path, (80, 48)), np.rot90(NOISE, -1)[..., ::-1])


def test_a_file_of_another_size_is_scaled_to_the_frame(tmp_path):
    assert read_image(saved(tmp_path / "a.jpg"), (96, 160)).shape == (96, 160, 3)


@pytest.mark.parametrize(
    ("at_least", "shape"),
    [((6, 10), (6, 10)), ((7, 10), (12, 20)), ((24, 40), (24, 40)), ((24, 41), (48, 80))],
)
def test_reduced_decoding_stays_at_least_as_large_as_asked(tmp_path, at_least, shape):
    assert read_image(saved(tmp_path / "a.jpg"), (48, 80), at_least=at_least).shape[:2] == shape
    turned = saved(tmp_path / "b.jpg", orientation=8)
    assert read_image(turned, (80, 48), at_least=at_least[::-1]).shape[:2] == shape[::-1]


@pytest.mark.parametrize(
    ("name", "mode", "colour", "bgr"),
    [
        ("grey.jpg", "L", 90, (90, 90, 90)),
        ("alpha.png", "RGBA", (200, 50, 10, 255), (10, 50, 200)),
        ("palette.png", "P", (200, 50, 10), (10, 50, 200)),
        ("deep.png", "I;16", 90 * 256, (90, 90, 90)),
        ("deep.tif", "I;16", 90 * 256, (90, 90, 90)),
        ("print.jpg", "CMYK", (55, 205, 245, 0), (10, 50, 200)),
    ],
)
def test_every_kind_of_pixel_becomes_bgr(tmp_path, name, mode, colour, bgr):
    image = read_image(saved(tmp_path / name, Image.new(mode, (16, 8), colour)))
    assert (image.shape, image.dtype) == ((8, 16, 3), np.uint8)
    assert np.abs(image - np.array(bgr)).max() <= 2


def test_a_jpeg_that_lacks_only_its_end_marker_is_read_whole_and_quietly(tmp_path, capfd):
    whole = cv2.imread(saved(tmp_path / "a.jpg"))
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-2])
    assert np.array_equal(read_image(str(tmp_path / "a.jpg")), whole)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6])
def test_a_truncated_image_is_unreadable(tmp_path, name, share):
    path = saved(tmp_path / name)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(share * len(data))])
    with pytest.raises(UnreadableImage, match=name):
        read_image(path)


def test_a_missing_image_is_unreadable(tmp_path):
    with pytest.raises(UnreadableImage, match=r"gone\.jpg"):
        read_image(str(tmp_path / "gone.jpg"))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_too_many_pixels_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(images, "MAX_PIXELS", 48 * 80 - 1)
    with pytest.raises(UnreadableImage, match="more than 3,839 pixels"):
        read_image(saved(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "save", "format"),
    [
        ("a.heic", lambda path: path.write_bytes(b"\0\0\0\x18ftypheic"), "HEIC"),
        ("phone.jpg", lambda path: path.write_bytes(b"\0\0\0\x18ftypmif1"), "HEIC"),
        ("a.jxl", lambda path: path.write_bytes(b"\xff\x0a"), "JPEG XL"),
        ("a.NEF", lambda path: saved(path, format="TIFF"), r"camera raw \(NEF\)"),
        ("a.tga", saved, "TGA"),
        ("grey.tif", lambda path: cv2.imwrite(str(path), NOISE[..., 0].astype(np.float32)), "32-bit TIFF"),
        ("whole.tif", lambda path: saved(path, Image.new("I", (8, 8))), "32-bit TIFF"),
        (
            "colour.tif",
            lambda path: cv2.imwrite(str(path), np.dstack([NOISE, NOISE])[..., :4] / np.float32(9)),
            "32-bit TIFF",
        ),
    ],
)
def test_an_image_that_cannot_be_decoded_is_named_for_its_format(tmp_path, name, save, format):
    save(tmp_path / name)
    for read in (read_header, read_image):
        with pytest.raises(UnreadableImage, match=f"{name}: it is a {format} file.*Convert it"):
            read(str(tmp_path / name))


def test_a_jpeg_is_read_under_any_name(tmp_path):
    assert read_image(saved(tmp_path / "a.heic", format="JPEG")).shape == NOISE.shape


RAMP = np.tile(np.linspace(0, 1, 80), (48, 1))


def deep(path, low, high, channels=1, hot_pixel=False):
    values = (low + RAMP * (high - low)).astype(np.uint16)
    values[9, 9] = 65535 if hot_pixel else values[9, 9]
    cv2.imwrite(str(path), np.dstack([values] * channels))
    return str(path)


@pytest.mark.parametrize(("name", "channels"), [("a.png", 1), ("a.png", 3), ("a.tif", 1), ("a.tif", 3), ("a.pgm", 1)])
@pytest.mark.parametrize(("low", "high"), [(0, 255), (0, 1023), (0, 4095), (0, 16383), (27315, 31315)])
def test_unscaled_values_in_a_sixteen_bit_file_are_refused_and_not_skipped(tmp_path, name, channels, low, high):
    with pytest.raises(UserError, match=f"such as {name}, decode nearly black.*Scale all images") as caught:
        read_image(deep(tmp_path / name, low, high, channels, hot_pixel=True))
    assert not isinstance(caught.value, UnreadableImage)


def test_a_ten_bit_colour_ppm_is_refused(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 80 48 1023\n" + (NOISE.astype(int) * 4).astype(">u2").tobytes())
    with pytest.raises(UserError, match="decode nearly black"):
        read_image(str(tmp_path / "a.ppm"))


def test_a_dark_frame_among_scaled_images_is_read_as_dark(tmp_path):
    bright, dark = deep(tmp_path / "b.png", 0, 65535), deep(tmp_path / "a.png", 0, 1023)
    assert (read_image(dark).max(), read_image(bright).max()) == (3, 255)
    assert "dark frame" in why_one_colour(dark, read_image(dark))


def test_a_lone_dark_frame_that_loses_nothing_is_read(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), (NOISE // 32).astype(np.uint16) * 257)
    assert np.array_equal(read_image(str(tmp_path / "a.png")), NOISE // 32)


def test_unscaled_images_stop_a_split_when_it_is_read(tmp_path):
    for stem in "abc":
        write(tmp_path / f"{stem}.txt", "0 0.5 0.5 0.2 0.2")
        deep(tmp_path / f"{stem}.png", 0, 4095)
    with pytest.raises(UserError, match="decode nearly black"):
        open_dataset(tmp_path).split("train")
    for stem in "ab":
        deep(tmp_path / f"{stem}.png", 0, 65535)
    assert len(open_dataset(tmp_path).split("train")) == 3
