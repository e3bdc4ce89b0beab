"""Whether scoring grows with the number of classes, and gives the figures of a plain pycocotools run."""

import argparse
import contextlib
import io
import resource
from functools import partial

import numpy as np
from measuring import fresh_process, hardware, in_turns
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yolox_distill.data.table import Annotations, TextColumn
from yolox_distill.evaluators.metrics import coco_scores
from yolox_distill.inference.detections import DetectionTable

FEW, MANY = 12, 1200
MOST_SLOWDOWN, MOST_GIGABYTES, TOLERANCE = 3, 1, 1e-9


def scene(images: int, classes: int, per_image: int) -> tuple[Annotations, DetectionTable]:
    """One box an image. Its first detection is a rough hit, and the others are of random classes."""
    random = np.random.default_rng(0)
    low = random.uniform(0, 300, (images, 2))
    boxes, labels = np.hstack([low, low + random.uniform(10, 200, (images, 1))]), np.arange(images) % classes
    names, paths = tuple(map(str, range(classes))), TextColumn(map(str, range(images)))
    truth = Annotations.without_boxes(names, paths, np.full((images, 2), 512))
    truth = truth.with_boxes(np.arange(images), boxes, labels)
    rows = np.repeat(np.arange(images), per_image)
    rough = boxes[rows] + random.normal(0, 0.05, (len(rows), 4)) * (boxes[rows, 2:3] - boxes[rows, :1])
    guesses = random.integers(classes, size=len(rows))
    guesses[::per_image] = labels
    return truth, DetectionTable(rows, rough, random.random(len(rows)), guesses)


def ours(images: int, classes: int, per_image: int, backend: str) -> tuple[float, float, list[float | None]]:
    """The seconds, the whole process's peak memory in GB, and the twelve figures."""
    score = partial(coco_scores, *scene(images, classes, per_image), backend=backend)
    seconds = in_turns({"score": score}, rounds=3, warm_up=0)["score"]
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, list(score().figures.values())


def plain_pycocotools(images: int, classes: int, per_image: int) -> list[float]:
    truth, found = scene(images, classes, per_image)

    def entry(image: int, label: int, box: list[float]) -> dict[str, object]:
        return {"image_id": image, "category_id": label, "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]]}

    labelled = zip(truth.labels.tolist(), truth.boxes.tolist(), truth.areas.tolist(), strict=True)
    detected = zip(found.images.tolist(), found.labels.tolist(), found.boxes.tolist(), found.scores, strict=True)
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in range(classes)],
        "annotations": [
            entry(image, label, box) | {"id": image + 1, "area": area, "iscrowd": 0}
            for image, (label, box, area) in enumerate(labelled)
        ],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        results = coco.loadRes([entry(image, label, box) | {"score": score} for image, label, box, score in detected])
        evaluation = COCOeval(coco, results, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=3000)
    parser.add_argument("--detections", type=int, default=10, help="on each image")
    parser.add_argument("--backend", choices=("pycocotools", "hotcoco"), default="pycocotools")
    parser.add_argument("--no-reference", action="store_true", help="leave out the plain run, which takes minutes")
    args = parser.parse_args()

    print(hardware())
    seconds, misses = {}, []
    for classes in (FEW, MANY):
        with fresh_process() as process:
            measured = process.submit(ours, args.images, classes, args.detections, args.backend)
            seconds[classes], gigabytes, figures = measured.result()
        print(f"{args.images} images, {classes} classes, {args.backend}: {seconds[classes]:.2f} s, {gigabytes:.2f} GB")
        misses += [f"{classes} classes take {gigabytes:.2f} GB"] * (gigabytes >= MOST_GIGABYTES)
        if not args.no_reference:
            with fresh_process() as process:
                expected = process.submit(plain_pycocotools, args.images, classes, args.detections).result()
            difference = np.abs(np.subtract([-1 if one is None else one for one in figures], expected)).max()
            print(f"    largest difference from plain pycocotools: {difference:.1e}")
            misses += [f"the figures of {classes} classes differ"] * bool(difference > TOLERANCE)
    slowdown = seconds[MANY] / seconds[FEW]
    print(f"{MANY} classes take {slowdown:.2f} times as long as {FEW}")
    misses += [f"that is more than {MOST_SLOWDOWN} times"] * (slowdown > MOST_SLOWDOWN)
    if misses:
        raise SystemExit(f"Missed: {'; '.join(misses)}.")


if __name__ == "__main__":
    main()
