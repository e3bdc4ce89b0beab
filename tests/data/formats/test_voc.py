import pytest

from tests.data.formats.forms import voc_devkit
from tests.support.scene import SCENE, TRAIN, VAL, draw, expected, observed, voc_text, write
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError

PICTURE = SCENE[0]
TEXT = voc_text(PICTURE)


def opened(root, text, **options):
    draw(root / "a.jpg", PICTURE)
    (root / "a.xml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_dataset(root, **options)


def test_difficult_boxes_are_marked(tmp_path):
    text = TEXT.replace("<name>dog", "<difficult>1</difficult><name>dog")
    assert opened(tmp_path, text).split("train").difficult.tolist() == [False, True]


def test_decimal_commas_are_read(tmp_path):
    assert opened(tmp_path, TEXT.replace(">10<", ">10,5<", 1)).split("train").boxes[0, 0] == 10.5


def test_invisible_differences_do_not_make_another_class(tmp_path):
    text = TEXT.replace("cat", "red fox").replace("dog", " red\u00a0fox\u200b")
    assert opened(tmp_path, text).classes == ("red fox",)


@pytest.mark.parametrize("name", ["猫", "狗"], ids=["valid as UTF-8 too", "not valid as UTF-8"])
def test_a_declared_encoding_is_honoured(tmp_path, name):
    text = '<?xml version="1.0" encoding="GBK"?>\n' + TEXT.replace("cat", name)
    assert opened(tmp_path, text.encode("gbk")).classes == ("dog", name)


@pytest.mark.parametrize("declared", ["utf-16", "ISO-8859-1", "UTF-8"])
@pytest.mark.parametrize("start", ["", "\n"])
def test_a_file_saved_as_utf8_is_read_whatever_it_still_declares(tmp_path, start, declared):
    text = f'{start}<?xml version="1.0" encoding="{declared}"?>\n' + TEXT.replace("cat", "señal")
    assert opened(tmp_path, text).classes == ("dog", "señal")


def test_classes_are_alphabetical_and_lookalikes_are_reported(tmp_path):
    dataset = opened(tmp_path, TEXT.replace("cat", "Zebra"))
    assert dataset.classes == ("dog", "Zebra")
    assert "differ only in letter case, kept apart: 2" in opened(tmp_path, TEXT.replace("cat", "Dog")).summary()


def test_a_label_in_another_letter_case_matches_a_given_class(tmp_path):
    dataset = opened(tmp_path, TEXT, classes=["Dog", "cat"])
    assert dataset.split("train").labels.tolist() == [1, 0]
    assert "labels matched to a class in another letter case: 1" in dataset.summary()


def test_a_label_outside_the_given_classes_is_refused_with_its_line(tmp_path):
    with pytest.raises(UserError, match=r"a.xml, line 6: the label 'dog' is not in.*Did you mean 'dogs'"):
        opened(tmp_path, TEXT, classes=["cat", "dogs"]).split("train")


def test_trainval_serves_without_the_images_of_val(tmp_path):
    for file in voc_devkit(tmp_path).rglob("train.txt"):
        file.unlink()
    assert [observed(table) for table in open_dataset(tmp_path).for_training()] == [
        expected(TRAIN),
        expected(VAL),
    ]


def test_a_mask_does_not_stand_in_for_a_missing_photo(tmp_path):
    (voc_devkit(tmp_path) / "VOCdevkit/VOC2007/JPEGImages/a.jpg").unlink()
    assert observed(open_dataset(tmp_path).split("train")) == expected(TRAIN[1:])


def test_files_that_are_left_out_are_reported(tmp_path):
    write(voc_devkit(tmp_path / "listed") / "VOCdevkit/VOC2007/Annotations/z.xml", TEXT)
    assert "XML files that belong to no split, not read: 1" in open_dataset(tmp_path / "listed").summary()
    draw(tmp_path / "loose/z.jpg", PICTURE)
    assert "images with no XML file of their name" in opened(tmp_path / "loose", TEXT).summary()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "\n\n" + TEXT.replace("</size>", ""),
            r"a.xml, line 9: this is not valid XML .*tag mismatch",
        ),
        (TEXT.replace("<ymax>25</ymax>", ""), "line 5: this <bndbox> has no <ymax>"),
        (TEXT.replace(">25<", ">nan<"), "line 5: 'nan' is not a number"),
        (TEXT.replace(">25<", ">1,025<"), "line 5: the comma in '1,025' could mark decimals or thousands"),
        (TEXT.replace("cat", ""), "line 5: this <object> has no <name>"),
        (TEXT.replace("cat", "señal").encode("cp1252"), "line 5: this is not valid XML.*save it as UTF-8"),
        ('<!DOCTYPE a [<!ENTITY x "y">]>' + TEXT, "a.xml: XML entities are not accepted"),
        ("<annotation>" * 10_000, "Excessive depth"),
        ('<!DOCTYPE a SYSTEM "a.dtd">' + TEXT.replace("cat", "&x;"), "XML entities are not accepted"),
        ("<project/>", "(?s)has no boxes.*start with <project>"),
    ],
    ids=range(10),
)
def test_a_fault_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, text).split("train")
