import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from PIL import features

from yolox_distill.errors import UserError
from yolox_distill.inference.drawing import Fonts, draw_boxes


@pytest.fixture(autouse=True)
def system(monkeypatch):
    """What the look-up of a system font finds: the last of these."""
    files = [font_manager.findfont("DejaVu Sans")]
    monkeypatch.setattr(font_manager, "findfont", lambda _: files[-1])
    return files


def font_with(letters, file):
    """A font in which each of these letters is a black triangle."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((0, 700))
    pen.lineTo((700, 0))
    pen.closePath()
    builder = FontBuilder(1000, isTTF=True)
    builder.setupGlyphOrder([".notdef", "mark"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, letters), "mark"))
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "mark": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (800, 0), "mark": (800, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": file.stem, "styleName": "Regular"})
    builder.setupPost()
    builder.save(file)
    return file


def chosen(text, preferred=None):
    text, file = Fonts(preferred).drawable(text, 6)
    return text, file.stem


def drawn(caption, label=0, using=None):
    image, box = np.zeros((60, 120, 3), np.uint8), np.array([[5.0, 30, 100, 55]])
    return draw_boxes(image, box, np.array([label]), {label: caption}, fonts=using or Fonts()).tobytes()


@pytest.mark.parametrize(("name", "other"), [("кот", "дом"), ("γάτα", "ψάρι"), ("قطة", "كلب"), ("חתול", "ארנב")])
def test_these_scripts_need_no_installed_font(name, other, logged):
    if name in ("قطة", "חתול") and not features.check("raqm"):
        pytest.skip("Pillow has no FriBiDi here")
    assert chosen(name) == (name, "DejaVuSans")
    # Empty boxes would look the same for any word of that length.
    assert drawn(name) != drawn(other) and not logged


def test_a_name_that_dejavu_lacks_takes_the_system_s_font(system, tmp_path, logged):
    system.append(font_with("猫", tmp_path / "Han.ttf"))
    assert [chosen("猫"), chosen("cat")] == [("猫", "Han"), ("cat", "DejaVuSans")]
    assert not logged


def test_the_named_font_goes_first(tmp_path):
    assert chosen("cat 1", font_with("cat 1", tmp_path / "Mine.ttf")) == ("cat 1", "Mine")
    (tmp_path / "notes.txt").write_text("no font")
    with pytest.raises(UserError, match="is not a font"):
        Fonts(tmp_path / "notes.txt")


def test_a_name_that_no_font_has_becomes_its_number_with_one_warning(logged):
    using = Fonts()
    assert drawn("猫 犬", 2, using) == drawn("#3", 2)
    assert drawn("बिल्ली", 4, using) == drawn("#5", 4)
    (warning,) = logged
    assert all(part in warning for part in ("WARNING", "猫 犬", "fonts-noto", "--font"))


def test_letters_are_not_drawn_backwards_without_fribidi(monkeypatch, logged):
    monkeypatch.setattr(features, "check", lambda _: False)
    assert chosen("חתול")[0] == "#7"
    assert "libfribidi0" in logged[0]


def painted(boxes, side=400, **options):
    """Where the picture of these boxes differs from the image."""
    image, labels = np.zeros((side, side, 3), np.uint8), np.zeros(len(boxes), int)
    picture = draw_boxes(image, np.array(boxes, float), labels, ["starfish"], scores=[0.5] * len(boxes), **options)
    return np.asarray(picture).any(axis=2)


@pytest.mark.parametrize("rows", [5, 10])
def test_small_boxes_stay_clear_and_one_tag_names_their_colour(rows):
    boxes = [(x, y, x + 6, y + 6) for x in range(100, 100 + 10 * rows, 10) for y in range(100, 100 + 10 * rows, 10)]
    tagged, plain = painted(boxes), painted(boxes, tags=False)
    assert not any(tagged[y1:y2, x1:x2].any() for x1, y1, x2, y2 in boxes)
    assert plain.sum() == len(boxes) * (8 * 8 - 6 * 6)
    assert 100 < (tagged & ~plain).sum() < 60 * 12


def test_lines_and_tags_grow_with_their_box():
    def line_and_tag(side):
        box = [(200, 200, 200 + side, 200 + side)]
        plain = painted(box, 1600, tags=False)
        return plain[200 + side // 2].sum() // 2, (painted(box, 1600) & ~plain).any(axis=1).sum()

    (thin, low), (thick, high) = line_and_tag(20), line_and_tag(600)
    assert (thin, thick) == (1, 4) and 0 < 2 * low < high


def test_a_box_that_fills_the_image_is_named_inside_and_one_without_area_is_drawn():
    assert painted([(0, 0, 400, 400)])[3:12, 3:60].any()
    assert painted([(400, 400, 400, 400), (-9, -9, -5, -5)], tags=False)[[0, -1], [0, -1]].all()


def test_control_characters_are_spelled_out():
    assert chosen("a\nb\x1b") == ("a b\\x1b", "DejaVuSans")
