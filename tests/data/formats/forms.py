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
    csv_text,
    draw,
    draw_all,
    label_all,
    labelme_document,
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


def form(has_splits=True, classes=CLASSES, format=None):
    def register(writer):
        def write_form(root):
            return writer(root) or root

        FORMS[writer.__name__] = Form(write_form, format or writer.__name__.split("_")[0], has_splits, classes)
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


@form()
def yolo_with_masks_named_like_the_photos(root):
    for split, pictures in BOTH.items():
        draw_all(root / split / "images", pictures)
        draw_all(root / split / "seg_masks", [picture._replace(shade=0) for picture in pictures], "{}.png")
        label_all(root / split / "labels", pictures)
    write(root / "classes.txt", NAMES)


@form(has_splits=False)
def yolo_named_like_paperwork(root):
    stems = ["license_plate_1", "licence", "README", "labels", "test", "train2"]
    pictures = [picture._replace(stem=stem) for picture, stem in zip(SCENE, stems, strict=True)]
    draw_all(root / "photos", pictures)
    label_all(root, [picture for picture in pictures if picture.objects])
    write(root / "obj.names", NAMES)


@form(has_splits=False)
def yolo_label_studio_with_quoted_label_files(root):
    draw_all(root / "images", SCENE, "étagère {}.jpg")
    label_all(root / "labels", [picture._replace(stem=f"%C3%A9tag%C3%A8re%20{picture.stem}") for picture in SCENE])
    write(root / "classes.txt", NAMES)


@form(has_splits=False)
def coco_label_studio_with_addresses(root):
    document = coco_document(SCENE)
    addresses = ["/data/local-files/?d=store/shelf%20{}.png", "/data/local-files/?d=store%5Cshelf%20{}.png"]
    addresses += ["/data/local-files/?d=shelf%20{}.png", "s3://bucket/shelf {}.png", "images/shelf%20{}.png"]
    addresses += ["https://bucket.example/shelf%20{}.png?Signature=a/b"]
    for image, address, picture in zip(document["images"], addresses, SCENE, strict=True):
        image["file_name"] = address.format(picture.stem)
    write(root / "result.json", document)
    draw_all(root / "images", SCENE, "shelf {}.png")


@form(has_splits=False)
def coco_with_masks_named_like_the_photos(root):
    write(root / "annotations/annotations.json", coco_document(SCENE))
    draw_all(root / "train_images", SCENE)
    draw_all(root / "train_masks", [picture._replace(shade=0) for picture in SCENE])


@form(has_splits=False)
def coco_with_photos_of_face_masks(root):
    write(root / "boxes.json", coco_document(SCENE))
    draw_all(root / "with_mask", TRAIN)
    draw_all(root / "plain", VAL)


@form(classes=CLASSES[::-1])
def voc_paddle(root):
    for picture in SCENE:
        write(root / f"annotations/box {picture.stem}.xml", voc_text(picture, "stale.jpg"))
    draw_all(root / "images", SCENE, "photo {}.jpg")
    for name, pictures in ROBOFLOW.items():
        lines = (f"./images/photo {p.stem}.jpg ./annotations/box {p.stem}.xml\n" for p in pictures)
        write(root / f"{name}.txt", "".join(lines))
    write(root / "label_list.txt", "\n".join(CLASSES[::-1]))


@form(has_splits=False)
def voc_clips_whose_frames_share_names(root):
    for index, picture in enumerate(SCENE):
        clip, frame = f"clip{index // 2}", picture._replace(stem=f"{index % 2:06}")
        write(root / f"Annotations/{clip}/{frame.stem}.xml", voc_text(frame))
        draw_all(root / "Data" / clip, [frame])


@form(has_splits=False)
def voc_clips_that_each_have_two_folders(root):
    for index, picture in enumerate(SCENE):
        clip, frame = f"clip{index // 2}", picture._replace(stem=f"{index % 2:06}")
        write(root / f"{clip}/boxes/{frame.stem}.xml", voc_text(frame))
        draw_all(root / clip / "frames", [frame])


@form(has_splits=False)
def labelme_side_by_side(root):
    for picture, written in zip(SCENE, ["a.jpg", "D:\\old\\b.jpg", "gone.png", "a.jpg", "E.JPG", "f"], strict=True):
        write(root / f"{picture.stem}.json", labelme_document(picture, written))
    draw_all(root, SCENE)
    write(root / "settings.json", {"theme": "dark"})


@form(classes=(*CLASSES[::-1], "unused"))
def labelme_x_anylabeling_with_an_output_folder(root):
    for split, pictures in BOTH.items():
        for picture in pictures:
            document = labelme_document(picture, f"..\\photos\\{picture.stem}.jpg", outline=True)
            write(root / split / f"out/{picture.stem}.json", document)
        draw_all(root / split / "photos", pictures)
    write(root / "labels.txt", "\n".join(["__ignore__", "_background_", *CLASSES[::-1], "unused"]))


@form()
def labelme_with_lists(root):
    for picture in SCENE:
        write(root / f"annotations/{picture.stem}.json", labelme_document(picture))
    draw_all(root / "images", SCENE)
    for split, pictures in BOTH.items():
        write(root / f"{split}_list.txt", "".join(f"{picture.stem}\n" for picture in pictures))


@form()
def csv_roboflow(root):
    for split, pictures in ROBOFLOW.items():
        write(root / split / "_annotations.csv", csv_text(pictures))
        draw_all(root / split, pictures)


@form()
def csv_by_its_train_file(root):
    for split, pictures in BOTH.items():
        frames = [picture._replace(stem=str(index)) for index, picture in enumerate(pictures)]
        write(root / f"images/{split}_labels.csv", csv_text(frames))
        draw_all(root / "images" / split, frames)
    return root / "images/train_labels.csv"


@form()
def csv_from_a_spreadsheet_with_a_split_column(root):
    rows = [
        f'{x1},0;{x2};{y1};{y2};"{name}"; {p.stem}.jpg;{p.split};' for p in SCENE for name, x1, y1, x2, y2 in p.objects
    ]
    header = "Boxes of May;;\n\nX Min;X Max;Y Min;Y Max;Label;File name;Split;Comment\n"
    write(root / "boxes.csv", header + "\n".join([*rows, ";;;;;c.jpg;train", ";;;;;;;"]))
    draw_all(root / "photos", SCENE)


def rows_of(picture, pattern):
    return [pattern.format(*box, name=name, number=CLASSES.index(name)) for name, *box in picture.objects]


@form(format="named-rows")
def named_kitti(root):
    for picture in SCENE:
        rows = rows_of(
            picture, "{name} 0.00 0 -1.57 {:.2f} {:.2f} {:.2f} {:.2f} 1.65 1.67 3.64 -0.65 1.71 46.7 -1.59\n"
        )
        write(root / f"training/label_2/{picture.stem}.txt", "".join(rows))
        write(root / f"training/calib/{picture.stem}.txt", f"P0: {'7.2e+02 ' * 12}\n")
    for folder, pictures in {"image_2": SCENE, "image_3": [p._replace(shade=0) for p in SCENE]}.items():
        draw_all(root / "training" / folder, pictures, "{}.png")
    for split, pictures in BOTH.items():
        write(root / f"ImageSets/{split}.txt", "".join(f"{picture.stem}\n" for picture in pictures))


@form(format="named-rows")
def named_open_images_toolkit(root):
    for split, pictures in {"train": TRAIN, "validation": VAL}.items():
        draw_all(root / split / "Pets", pictures)
        for picture in pictures:
            write(root / split / f"Pets/Label/{picture.stem}.txt", "".join(rows_of(picture, "{name} {} {} {} {}\n")))


def box_list(pictures, box="{},{},{},{},{number}", image="{}.jpg"):
    return "".join(" ".join([image.format(p.stem), *rows_of(p, box)]) + "\n" for p in pictures)


@form()
def list_roboflow(root):
    for split, pictures in ROBOFLOW.items():
        write(root / split / "_annotations.txt", box_list(pictures))
        write(root / split / "_classes.txt", NAMES)
        draw_all(root / split, pictures)


@form()
def list_keras_by_its_train_file(root):
    for split, pictures in BOTH.items():
        write(root / f"2007_{split}.txt", box_list(pictures, "{} {} {} {} {number}", "D:\\old data\\photos\\{}.jpg"))
    write(root / "model_data/pet_classes.txt", NAMES)
    draw_all(root / "photos", SCENE)
    return root / "2007_train.txt"


@form(has_splits=False)
def list_retinanet(root):
    rows = [f"photos/{p.stem}.jpg,{row}\n" for p in SCENE for row in rows_of(p, "{},{},{},{},{name}") or [",,,,"]]
    write(root / "annotations.csv", "".join(rows))
    draw_all(root / "photos", SCENE)
