"""How good `yolox-distill label` is on coco128, by pycocotools and against the labels that COCO's people made."""

import argparse
import contextlib
import io
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from measuring import REPOSITORY, assets, hardware
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

TARGET_AP = 38
THRESHOLDS = (0.3, 0.5, 0.7, 0.9)


def true_labels(dataset: Path, labelled: dict[str, Any]) -> COCO:
    """The YOLO text files, read without our own readers, under the ids that `labelled` uses."""
    names = yaml.safe_load((dataset / "data.yaml").read_text())["names"]
    category_ids = {category["name"]: category["id"] for category in labelled["categories"]}
    annotations = []
    for image in labelled["images"]:
        file = dataset / "labels/val2017" / f"{Path(image['file_name']).stem}.txt"
        with Image.open(dataset / "images/val2017" / Path(image["file_name"]).name) as picture:
            sides = np.array(picture.size * 2)
        for line in file.read_text().splitlines() if file.exists() else []:
            label, *shares = line.split()
            x, y, width, height = (np.array(shares, dtype=float) * sides).tolist()
            box = {"bbox": [x - width / 2, y - height / 2, width, height], "area": width * height, "iscrowd": 0}
            ids = {"id": len(annotations) + 1, "image_id": image["id"], "category_id": category_ids[names[int(label)]]}
            annotations.append(box | ids)
    truth = COCO()
    truth.dataset = labelled | {"annotations": annotations}
    truth.createIndex()
    return truth


def scored(dataset: Path, labelled: dict[str, Any]) -> COCOeval:
    with contextlib.redirect_stdout(io.StringIO()):
        truth = true_labels(dataset, labelled)
        evaluation = COCOeval(truth, truth.loadRes(labelled["annotations"]), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation


def precision_and_recall(evaluation: COCOeval, threshold: float) -> tuple[float, float]:
    """At an IoU of 0.5, over all classes and sizes."""
    cells = [cell for cell in evaluation.evalImgs if cell and cell["aRng"] == evaluation.params.areaRng[0]]
    hits = np.concatenate([cell["dtMatches"][0][np.array(cell["dtScores"]) >= threshold] > 0 for cell in cells])
    return hits.mean(), hits.sum() / sum(len(cell["gtIds"]) for cell in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further flags, such as --fp16, go to the command.")
    parser.add_argument("--teacher", default="hf:facebook/detr-resnet-50")
    parser.add_argument("--conf", type=float, default=0.01)
    parser.add_argument("--images", type=int, help="only the first so many")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="copy the labels here")
    args, flags = parser.parse_known_args()

    dataset = assets() / "data/coco128"
    files = sorted((dataset / "images/val2017").glob("*.jpg"))[: args.images]
    with tempfile.TemporaryDirectory() as scratch:
        for file in files:
            shutil.copy(file, scratch)
        output = Path(scratch, "labels.json")
        command = ["label", scratch, "-c", args.teacher, "--conf", str(args.conf), "--output", str(output), *flags]
        subprocess.run([sys.executable, "-m", "yolox_distill", *command], check=True, cwd=REPOSITORY)
        labelled = json.loads(output.read_text())
        if args.keep:
            shutil.copy(output, args.keep)
    if len(labelled["images"]) != len(files):
        raise SystemExit(f"Only {len(labelled['images'])} of {len(files)} images were labelled.")

    evaluation = scored(dataset, labelled)
    ap, ap50 = 100 * evaluation.stats[:2]
    print(f"\n{hardware()}\n{args.teacher} at {args.conf} on {len(files)} images: AP {ap:.2f}, AP50 {ap50:.2f}")
    for threshold in (threshold for threshold in THRESHOLDS if threshold >= args.conf):
        precision, recall = precision_and_recall(evaluation, threshold)
        print(f"--conf {threshold}: precision {precision:.0%}, recall {recall:.0%}")
    if ap < TARGET_AP:
        raise SystemExit(f"That is below the target of {TARGET_AP} AP.")


if __name__ == "__main__":
    main()
