"""The scene as each labelling tool exports it. `FORMS[name].write(folder)` returns the path to open."""

import shutil
from collections.abc import Callable
from typing import NamedTuple

from tests.support.scene import (
    CLASSES,
    SCENE,
    TRAIN,
    VAL,
    coco_document,
    draw,
    draw_all,
    label_all,
    voc_text,
    write,
    yolo_text,
)


class Form(NamedTuple):
    write: Callable
    format: str
    has_splits: bool  # without them, the whole scene is the train split
    classes: tuple


FORMS = {}
BOTH = {"train": TRAIN, "val": VAL}
ROBOFLOW = {"train": TRAIN, "valid": VAL}
NAMES = "\n".join(CLASSES) + "\n"


def form(has_splits=True, classes=CLASSES):
    def register(writer):
        def write_form(root):
            return writer(root) or root

        FORMS[writer.__name__] = Form(write_form, writer.__name__.split("_")[0], has_splits, classes)
        return write_form

    return register


@form()
def coco_standard(root):
    for split, pictures in BOTH.items():
        document = coco_document(pictures, {"señal roja": 90, "cat": 3, "dog": 17})
        write(root / f"annotations/instances_{split}2017.json", document)
        write(root / f"annotations/person_keypoints_{split}2017.json", coco_document(pictures[:1]))
        write(root / f"annotations/captions_{split}2017.json", {"images": [], "annotations": []})
        draw_all(root / f"{split}2017", pictures)


@form()
def coco_by_its_train_file(root):
    return coco_standard(root) / "annotations/instances_train2017.json"


@form(classes=("animals", *CLASSES))
def coco_roboflow(root):
    ids = {name: index for index, name in enumerate(("animals", *CLASSES))}
    for split, pictures in ROBOFLOW.items():
        write(root / split / "_annotations.coco.json", coco_document(pictures, ids, "{}_jpg.rf.0f3a.jpg"))
        draw_all(root / split, pictures, "{}_jpg.rf.0f3a.jpg")
    write(root / "README.roboflow.txt", "Exported.\n")


@form(classes=("animals", *CLASSES))
def coco_roboflow_zip(root):
    coco_roboflow(root / "packed/test export")
    write(root / "packed/__MACOSX/test export/train/._annotations.coco.json", "\0\5")
    return root / shutil.make_archive(root / "export", "zip", root / "packed")


@form(has_splits=False, classes=(*CLASSES, "unused"))
def coco_cvat(root):
    ids = {name: index + 1 for index, name in enumerate((*CLASSES, "unused"))}
    write(root / "annotations/instances_default.json", coco_document(SCENE, ids))
    draw_all(root / "images/default", SCENE)


@form()
def coco_cvat_subsets_that_share_file_names(root):
    for subset, pictures in {"Train": TRAIN, "Validation": VAL}.items():
        frames = [picture._replace(stem=f"frame_{index}") for index, picture in enumerate(pictures)]
        write(root / f"annotations/instances_{subset}.json", coco_document(frames))
        draw_all(root / "images" / subset, frames)


@form(has_splits=False)
def coco_label_studio(root):
    ids = {name: index for index, name in enumerate(CLASSES)}
    write(root / "result.json", coco_document(SCENE, ids, "..\\..\\upload\\5\\{}.webp"))
    draw_all(root / "images", SCENE, "{}.webp")


@form(has_splits=False)
def coco_by_its_only_file(root):
    return coco_label_studio(root) / "result.json"


@form()
def coco_labelme(root):
    write(root / "train.json", coco_document(TRAIN, name="D:\\work\\photos\\{}.jpg"))
    write(root / "val.json", coco_document(VAL, {"dog": 0, "señal roja": 1, "cat": 2}, "/gone/photos/{}.jpg"))
    write(root / "photos/a.json", {"shapes": [], "imagePath": "a.jpg"})
    draw_all(root / "photos", SCENE)


@form()
def coco_fiftyone(root):
    for split, pictures in {"train": TRAIN, "validation": VAL}.items():
        document = {"info": {"categories": ["x"]}, **coco_document(pictures, name="{}.png")}
        for image in document["images"]:
            del image["width"]
            image.update(height=None, license=None)
        for annotation in document["annotations"]:
            del annotation["id"], annotation["area"]
            annotation.update(iscrowd=None, segmentation=None)
        write(root / split / "labels.json", document)
        draw_all(root / split / "data", pictures, "{}.png")


@form()
def coco_converted(root):
    for split, pictures in BOTH.items():
        document = coco_document(pictures)
        new_id = (lambda old: old + 2**63) if split == "train" else (lambda old: f"img-{old}")
        for image in document["images"]:
            image.update(id=new_id(image["id"]), width=-1, height=str(image["height"]))
        for entry in document["annotations"]:
            entry.update({key: str(entry[key]) for key in ("category_id", "area", "iscrowd")}, id=1)
            entry.update(image_id=str(new_id(entry["image_id"])), bbox=[f"{v},0" for v in entry["bbox"]])
        write(root / f"annotations/{split}.json", document)
        draw_all(root / "images", pictures)


@form(has_splits=False)
def coco_polygons_only(root):
    document = coco_document(SCENE)
    for entry in document["annotations"]:
        x, y, width, height = entry.pop("bbox")
        entry["segmentation"] = [
            [x, y, x + width, y, x + 1, y + 1],
            [x, y + height, x + 1, y + 2, x + 2, y + 1],
        ]
    write(root / "annotations.json", document)
    draw_all(root, SCENE)


@form()
def voc_devkit(root):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox>"
    part = f"<part><name>head</name>{box}</part>"
    for year, pictures in {"2007": SCENE[::2], "2012": SCENE[1::2]}.items():
        project = root / f"VOCdevkit/VOC{year}"
        for picture in pictures:
            write(project / f"Annotations/{picture.stem}.xml", voc_text(picture, extra=part))
        draw_all(project / "JPEGImages", pictures)
        draw_all(project / "SegmentationClass", pictures, "{}.png")
        for split in ("train", "val", "trainval"):
            write(
                project / f"ImageSets/Main/{split}.txt",
                "".join(f"{p.stem}\n" for p in pictures if p.split in split),
            )
        write(project / "ImageSets/Main/train_val.txt", "".join(f"{p.stem} -1\n" for p in pictures))


@form(has_splits=False)
def voc_labelimg_side_by_side(root):
    for picture, filename in zip(SCENE, ["b.jpg", "b", "gone.png", "d.jpg", "E.JPG", "f.jpg"], strict=True):
        write(root / f"{picture.stem}.xml", voc_text(picture, filename, size=(0, 0)))
    draw_all(root, SCENE[:3])
    draw_all(root, SCENE[3:], "{}.JPG")
    write(root / "._a.xml", "\0\5")
    write(root / ".DS_Store", "\0\5")


@form(has_splits=False)
def voc_labelimg_two_folders(root):
    for picture in SCENE:
        write(root / f"annotations/label of {picture.stem}.XML", voc_text(picture))
    draw_all(root / "images", SCENE)


@form(has_splits=False, classes=(*CLASSES, "unused"))
def voc_cvat(root):
    attribute = "<attributes><attribute><name>rotation</name><value>0.0</value></attribute></attributes>"
    pictures = [picture._replace(stem=f"день 1/снимок {picture.stem}") for picture in SCENE]
    for picture in (picture for picture in pictures if picture.objects):
        write(root / f"Annotations/{picture.stem}.xml", voc_text(picture, number="{:.2f}", extra=attribute))
    draw_all(root / "JPEGImages", pictures)
    write(root / "ImageSets/Main/default.txt", "".join(f"{picture.stem}\n" for picture in pictures))
    rows = "".join(f"{name}:10,20,30::\n" for name in ("background", *CLASSES, "unused"))
    write(root / "labelmap.txt", f"# label:color_rgb:parts:actions\n{rows}")


@form()
def voc_roboflow(root):
    for split, pictures in ROBOFLOW.items():
        for picture in pictures:
            text = voc_text(picture, tags=("xmin", "xmax", "ymin", "ymax"))
            text = text.replace(f"<xmax>{picture.width}<", f"<xmax>{picture.width + 1}<")
            write(root / split / f"{picture.stem}.xml", text)
        draw_all(root / split, pictures)


@form()
def yolo_ultralytics(root):
    for split, pictures in BOTH.items():
        draw_all(root / "images" / split, pictures)
        label_all(root / "labels" / split, [picture for picture in pictures if picture.objects])
    write(root / "labels/train/no image.txt", "0 0.5 0.5 0.1 0.1\n")
    write(root / "runs/args.yaml", "epochs: 3\nval: true\n")
    write(
        root / "pets.yml",
        "path: /home/someone/datasets/pets\ntrain: images/train\nval: images/val  # two\ntest:\n"
        "names:\n  1: dog\n  0: cat\n  2: señal roja\ndownload: |\n  raise SystemExit\n",
    )


@form()
def yolo_lists_and_linked_images(root):
    draw_all(root / "store", SCENE)
    label_all(root / "pets/labels", SCENE)
    (root / "pets/images").symlink_to(root / "store")
    for name, pictures in {"one": TRAIN[:2], "two": TRAIN[2:], "held": VAL}.items():
        write(root / f"pets/{name}.txt", "".join(f"./images/{picture.stem}.jpg\n" for picture in pictures))
    text = f"path: ../pets\ntrain: [one.txt, two.txt]\nval: held.txt\nnames: [{', '.join(CLASSES)}]\n"
    return write(root / "config/data.yaml", text)


@form()
def yolo_roboflow(root):
    for split, pictures in ROBOFLOW.items():
        draw_all(root / split / "images", pictures)
        label_all(root / split / "labels", pictures, polygon=split == "train")
    splits = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write(root / "data.yaml", f"{splits}\nnc: 3\nnames: {list(CLASSES)}\n\nroboflow:\n  version: 1\n")


@form()
def yolo_darknet(root):
    draw_all(root / "obj", SCENE)
    label_all(root / "obj", SCENE, tail="\n")
    write(root / "obj.names", NAMES + "\n")
    for name, pictures in ROBOFLOW.items():
        write(root / f"{name}.txt", "".join(f"build/darknet/data/obj/{p.stem}.jpg\n\n" for p in pictures))


@form(has_splits=False)
def yolo_cvat(root):
    draw_all(root / "obj_train_data", SCENE, "{}.PNG")
    label_all(root / "obj_train_data", SCENE)
    write(root / "obj.names", NAMES)
    write(root / "obj.data", "classes = 3\ntrain = data/train.txt\nnames = data/obj.names\n")
    write(root / "train.txt", "".join(f"data/obj_train_data/{picture.stem}.PNG\n" for picture in SCENE))


@form(has_splits=False)
def yolo_labelimg(root):
    for picture, style in zip(
        SCENE, [{"separator": ","}, {"tail": " 0.93"}, {}, {"separator": ", "}, {}, {}], strict=True
    ):
        text = yolo_text(picture, **style)
        write(root / f"{picture.stem}.txt", text.replace(".", ",") if picture.split == "val" else text)
        draw(root / f"{picture.stem}.jpg", picture)
    write(root / "classes.txt", NAMES)


@form()
def yolo_labelimg_with_a_class_file_for_each_split(root):
    for (split, pictures), classes in zip(BOTH.items(), (CLASSES, CLASSES[::-1]), strict=True):
        draw_all(root / split / "photos", pictures)
        label_all(root / split / "boxes", pictures, classes=classes)
        write(root / split / "boxes/classes.txt", "\n".join(classes))
