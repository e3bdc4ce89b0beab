"""One small labelled scene, and the pieces from which each format's files are written."""

import json
from typing import NamedTuple

from PIL import Image

from yolox_distill.data.images import read_image

CLASSES = ("cat", "dog", "señal roja")


class Picture(NamedTuple):
    stem: str
    split: str
    width: int
    height: int
    shade: int  # the image's one grey, by which it is known under any file name
    objects: tuple  # (class name, x1, y1, x2, y2)


SCENE = (
    Picture("a", "train", 80, 40, 20, (("cat", 10, 5, 30, 25), ("dog", 40, 10, 80, 40))),
    Picture("b", "train", 40, 80, 60, (("señal roja", 0, 0, 20, 50), ("cat", 15, 30, 35, 70))),
    Picture("c", "train", 64, 64, 100, ()),
    Picture("d", "train", 100, 50, 140, (("dog", 25, 5, 75, 45), ("señal roja", 5, 5, 15, 20))),
    Picture("e", "val", 80, 40, 180, (("dog", 8, 4, 48, 36), ("señal roja", 50, 10, 70, 30))),
    Picture("f", "val", 50, 100, 220, (("cat", 5, 20, 45, 90),)),
)
TRAIN = tuple(picture for picture in SCENE if picture.split == "train")
VAL = tuple(picture for picture in SCENE if picture.split == "val")


def expected(pictures):
    return {p.shade: ((p.height, p.width), sorted(p.objects)) for p in pictures}


def observed(table):
    """A table in the shape of `expected`. It opens the images, so a wrong path shows."""
    result = {}
    for image in range(len(table)):
        size, rows = tuple(table.sizes[image].tolist()), table.rows(image)
        pixels = read_image(table.paths[image])
        assert pixels.shape[:2] == size
        objects = [
            (table.classes[label], *(round(value, 2) for value in box))
            for label, box in zip(table.labels[rows], table.boxes[rows].tolist(), strict=True)
        ]
        result[20 * round(pixels.mean() / 20)] = (size, sorted(objects))
    assert len(result) == len(table)
    return result


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, indent=1)
    path.write_text(text, encoding="utf-8")
    return path


def draw(path, picture):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (picture.width, picture.height), (picture.shade,) * 3).save(path)
    return path


def draw_all(folder, pictures, name="{}.jpg"):
    for picture in pictures:
        draw(folder / name.format(picture.stem), picture)


def coco_document(pictures, ids=None, name="{}.jpg"):
    ids = ids or {label: index + 1 for index, label in enumerate(CLASSES)}
    images = [
        {"id": index, "file_name": name.format(p.stem), "width": p.width, "height": p.height}
        for index, p in enumerate(pictures)
    ]
    annotations = [
        {"image_id": index, "category_id": ids[label], "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0}
        for index, picture in enumerate(pictures)
        for label, x1, y1, x2, y2 in picture.objects
    ]
    for index, annotation in enumerate(annotations):
        annotation.update(id=index, area=annotation["bbox"][2] * annotation["bbox"][3])
    categories = [{"id": key, "name": label} for label, key in ids.items()]
    return {"images": images, "annotations": annotations[::-1], "categories": categories}


def voc_text(picture, filename=None, size=None, tags=("xmin", "ymin", "xmax", "ymax"), number="{}", extra=""):
    width, height = size or (picture.width, picture.height)
    lines = [
        "<annotation>",
        f"<filename>{filename or picture.stem + '.jpg'}</filename>",
        "<path>C:\\Users\\someone\\old\\photo.jpg</path>",
        f"<size><width>{width}</width><height>{height}</height></size>",
    ]
    for label, *box in picture.objects:
        corners = dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
        inner = "".join(f"<{tag}>{number.format(corners[tag])}</{tag}>" for tag in tags)
        lines.append(f"<object>{extra}<name>{label}</name><bndbox>{inner}</bndbox></object>")
    return "\n".join([*lines, "</annotation>\n"])


def yolo_text(picture, classes=CLASSES, polygon=False, separator=" ", tail=""):
    rows = []
    for label, x1, y1, x2, y2 in picture.objects:
        left, right, top, bottom = (
            x1 / picture.width,
            x2 / picture.width,
            y1 / picture.height,
            y2 / picture.height,
        )
        box = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        values = [left, top, right, box[1], box[0], bottom] if polygon else box
        rows.append(separator.join([str(classes.index(label)), *(f"{v:.6f}" for v in values)]) + f"{tail}\n")
    return "".join(rows)


def label_all(folder, pictures, **style):
    for picture in pictures:
        write(folder / f"{picture.stem}.txt", yolo_text(picture, **style))


def labelme_document(picture, image_path=None, outline=False):
    """With `outline`, rectangles have four points, as X-AnyLabeling writes them."""
    shapes = [
        {
            "label": label,
            "points": [[x1, y1], [x2, y1], [x2, y2], [x1, y2]] if outline else [[x2, y1], [x1, y2]],
            "group_id": None,
            "shape_type": "rectangle",
            "flags": {},
        }
        for label, x1, y1, x2, y2 in picture.objects
    ]
    image = {"imagePath": image_path or f"{picture.stem}.jpg", "imageData": None}
    return {"version": "5.0", "shapes": shapes, **image, "imageHeight": picture.height, "imageWidth": picture.width}


def csv_text(pictures, name="{}.jpg"):
    rows = [(name.format(p.stem), p.width, p.height, *row) for p in pictures for row in p.objects or [[""] * 5]]
    return "filename,width,height,class,xmin,ymin,xmax,ymax\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


def counted(dataset, start):
    """The sum of the notes that start so."""
    return sum(note.count for _, note in dataset.notes() if note.what.startswith(start))
