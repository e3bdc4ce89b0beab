"""What a box's flags, its rotation and the order of its numbers mean, in every format that has them."""

import pytest

from tests.support.scene import SCENE, coco_document, counted, csv_text, draw_all, labelme_document, voc_text, write
from yolox_distill.data.dataset import open_dataset
from yolox_distill.errors import UserError

PICTURE = SCENE[0]._replace(width=96, height=64, objects=(("crate", 28, 27, 68, 37),))
IDS = {"crate": 1}


def attribute(name, value):
    return f"<attributes><attribute><name>{name}</name><value>{value}</value></attribute></attributes>"


def coco(root, pictures=(PICTURE,), **fields):
    document = coco_document(pictures, IDS)
    for entry in document["annotations"]:
        entry.update({key: value(entry) if callable(value) else value for key, value in fields.items()})
    write(root / "boxes.json", document)


def voc(root, extra):
    write(root / "a.xml", voc_text(PICTURE, extra=extra))


def labelme(root, **fields):
    document = labelme_document(PICTURE)
    document["shapes"][0].update(fields)
    write(root / "a.json", document)


def table_with(root, column, value):
    header, row = csv_text([PICTURE]).splitlines()
    write(root / "boxes.csv", f"{header},{column}\n{row},{value}\n")


def ro_label_img(root):
    box = "<robndbox><cx>48</cx><cy>32</cy><w>40</w><h>10</h><angle>1.5707963</angle></robndbox>"
    write(root / "a.xml", f"<annotation><object><name>crate</name>{box}</object></annotation>")


def opened(root, writer, pictures=(PICTURE,)):
    writer(root)
    draw_all(root, pictures)
    return open_dataset(root)


@pytest.mark.parametrize(
    ("writer", "hull"),
    [
        (lambda root: coco(root, attributes={"occluded": False, "rotation": 90.0}), [43, 12, 53, 52]),
        # 40 cos 30° + 10 sin 30° = 39.641 wide, and 40 sin 30° + 10 cos 30° = 28.660 high, about (48, 32).
        (lambda root: coco(root, attributes={"rotation": 330}), [28.179, 17.670, 67.821, 46.330]),
        (lambda root: voc(root, attribute("rotation", "270.0")), [43, 12, 53, 52]),
        (lambda root: table_with(root, "rotation", -90), [43, 12, 53, 52]),
        (ro_label_img, [43, 12, 53, 52]),
    ],
)
def test_a_rotated_box_is_read_as_its_hull(tmp_path, writer, hull):
    dataset = opened(tmp_path, writer)
    assert dataset.split("train").boxes.tolist() == [pytest.approx(hull, abs=1e-3)]
    assert counted(dataset, "rotated boxes") == 1
    assert dataset.has_new_corrections


def test_a_users_own_attributes_change_nothing(tmp_path):
    dataset = opened(tmp_path, lambda root: coco(root, attributes={"rotation": "left", "difficult": "a bit"}))
    assert dataset.split("train").boxes.tolist() == [[28, 27, 68, 37]]
    assert not dataset.notes() and not dataset.has_new_corrections


@pytest.mark.parametrize(
    "marking",
    [
        lambda root, mark: coco(root, **{mark: 1}),
        lambda root, mark: coco(root, attributes={mark: True}),
        lambda root, mark: voc(root, f"<{mark}>1</{mark}>"),
        lambda root, mark: voc(root, attribute(mark, True)),
        lambda root, mark: labelme(root, **{mark: True}),
        lambda root, mark: labelme(root, flags={mark: True}),
        lambda root, mark: table_with(root, mark, "TRUE"),
    ],
)
@pytest.mark.parametrize(("mark", "crowd", "difficult"), [("ignore", 1, 1), ("iscrowd", 1, 0), ("difficult", 0, 1)])
def test_a_mark_means_the_same_in_every_format(tmp_path, marking, mark, crowd, difficult):
    table = opened(tmp_path, lambda root: marking(root, mark)).split("train")
    assert (table.crowd.tolist(), table.difficult.tolist()) == ([crowd], [difficult])


@pytest.mark.parametrize("suffix", ["json", "xml", "csv", "txt", "labelme"])
def test_identical_rows_are_read_once(tmp_path, suffix):
    twice = PICTURE._replace(objects=(("crate", 24, 16, 48, 32), ("box", 24, 16, 48, 32), ("crate", 24, 16, 48, 32)))
    name, content = {
        "json": ("boxes.json", coco_document([twice], {"crate": 1, "box": 2})),
        "xml": ("a.xml", voc_text(twice)),
        "csv": ("boxes.csv", csv_text([twice])),
        "txt": ("a.txt", "".join(f"{label} 0.375 0.375 0.25 0.25\n" for label in (0, 1, 0))),
        "labelme": ("a.json", labelme_document(twice)),
    }[suffix]
    dataset = opened(tmp_path, lambda root: write(root / name, content))
    assert dataset.split("train").boxes.tolist() == [[24, 16, 48, 32]] * 2
    assert sorted(dataset.split("train").labels) == [0, 1]
    assert counted(dataset, "duplicate rows") == 1
    assert dataset.has_new_corrections


FOUR = [PICTURE._replace(stem=stem, objects=(("crate", 24, 16, 56, 40), ("crate", 60, 30, 80, 50))) for stem in "abcd"]


def corners(entry):
    x, y, width, height = entry["bbox"]
    return [x, y, x + width, y + height]


def sizes_as_corners(root):
    rows = [p._replace(objects=[(n, x, y, x2 - x, y2 - y) for n, x, y, x2, y2 in p.objects]) for p in FOUR]
    write(root / "boxes.csv", csv_text(rows))


def yolo_corners(root):
    for picture in FOUR:
        write(root / f"{picture.stem}.txt", "0 0.25 0.25 0.6 0.6\n0 0.6 0.5 0.85 0.8\n")


@pytest.mark.parametrize(
    ("writer", "message"),
    [
        (lambda root: coco(root, FOUR[:1], bbox=corners), r"written as corners .*, as their 'area' shows"),
        (lambda root: coco(root, FOUR, bbox=corners, area=None), r"as corners .*, as 4 of 8 boxes do not fit"),
        (sizes_as_corners, r"written as a corner and a size .* needs corners"),
        (yolo_corners, r"a.txt, line 1: .* written as corners .* needs a centre and a size"),
    ],
)
def test_boxes_written_in_another_order_stop_the_run(tmp_path, writer, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, writer, FOUR).split("train")


def test_weak_signs_of_another_order_are_a_note(tmp_path):
    dataset = opened(tmp_path, lambda root: coco(root, FOUR[:2], bbox=corners, area=None), FOUR)
    assert counted(dataset, "boxes that do not fit their image, but would if they were corners") == 2


def test_the_areas_of_masks_are_no_sign_of_another_order(tmp_path):
    assert not opened(tmp_path, lambda root: coco(root, FOUR, area=lambda entry: entry["area"] * 0.7), FOUR).notes()


def test_centres_in_place_of_a_corner_stop_the_run_unless_objects_leave_at_one_edge(tmp_path):
    def centres(root, second):
        objects = (("crate", 86, 20, 104, 40), second)
        coco(root, [picture._replace(objects=objects) for picture in FOUR], area=None)

    with pytest.raises(UserError, match="seem to be written as a centre and a size"):
        opened(tmp_path, lambda root: centres(root, ("crate", 30, 54, 50, 72)), FOUR).split("train")
    table = opened(tmp_path, lambda root: centres(root, ("crate", 30, 30, 50, 48)), FOUR).split("train")
    assert table.boxes[:2].tolist() == [[30, 30, 50, 48], [86, 20, 96, 40]]


@pytest.mark.parametrize(
    ("area", "areas"),
    [
        (1, [400, 768]),
        (300, [400, 768]),
        (96 * 64, [400, 768]),
        (lambda entry: entry["area"] / (96 * 64), [400, 768]),
        (lambda entry: entry["area"] * 4, [400, 768]),
        (lambda entry: entry["area"] / 8, [50, 96]),  # thin masks
        (lambda entry: 1 if entry["id"] == 0 else entry["area"] / 2, [200, 768]),
    ],
)
def test_an_area_that_is_not_the_objects_gives_way_to_that_of_the_box(tmp_path, area, areas):
    table = opened(tmp_path, lambda root: coco(root, FOUR, area=area), FOUR).split("train")
    assert table.areas[:2].tolist() == areas
