"""The stages of speed.py that run on the host: augmentation, scoring and start-up."""

import contextlib
import io
import itertools
import subprocess
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import cv2
import numpy as np
import peer
from measuring import DEVICE, REPOSITORY, assets, in_turns, seconds
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from speed_inputs import Inputs

from yolox_distill.data.loading.augment import Augmentation, Augmenter
from yolox_distill.data.loading.batches import TrainBatches
from yolox_distill.data.loading.source import ImageSource
from yolox_distill.evaluators.metrics import coco_scores
from yolox_distill.exp import Exp
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inference.detections import DetectionTable
from yolox_distill.inputs.evaluation import prepare_evaluation
from yolox_distill.precision import Precision

Figures = dict[str, Any]


def augment(inputs: Inputs, cached: bool) -> Figures:
    """YOLOX's full recipe at 640 px on one core, from the dataset to a finished batch of 16."""
    table, size, images = inputs.table("coco128", "val"), (640, 640), inputs.count(16)
    source = ImageSource(table, size)
    if cached:
        source.cache()
    ours, steps = TrainBatches(Augmenter(source, Augmentation()), images, 0, (size,), sys.maxsize), itertools.count()
    cv2.setNumThreads(0)
    jobs = {"ours": lambda: ours[next(steps)]}
    if inputs.with_peer:
        jobs["peer"] = peer.augment_job(table, images, cached)
    times = in_turns(jobs, rounds=inputs.count(11))
    return {"seconds": times, "images_per_second": {side: images / time for side, time in times.items()}}


def scoring(_: Inputs) -> Figures:
    """coco128 and YOLOX-Nano's 100 best detections on each image, repeated to 5,000 images."""
    exp = Exp()
    exp.merge(["data_dir", str(assets() / "data/coco128"), "test_size", "416", "test_conf", "1e-6"])
    evaluation = prepare_evaluation(assets() / "weights/yolox_nano_coco.pth", RunConfig.of(exp), Precision(DEVICE))
    found = replace(evaluation.evaluator, workers=0).detect(evaluation.network, evaluation.precision)
    rows = np.column_stack([found.boxes, found.scores, found.labels])
    best = [rows[found.images == image][:100] for image in range(128)]
    truth = evaluation.evaluator.annotations.select([image % 128 for image in range(5000)])
    detections = np.concatenate([np.insert(best[image % 128], 0, image, axis=1) for image in range(5000)])
    figures = {}
    table = DetectionTable(
        detections[:, 0].astype(int), detections[:, 1:5], detections[:, 5], detections[:, 6].astype(int)
    )

    def ours() -> None:
        figures["ours"] = list(coco_scores(truth, table, backend="hotcoco").figures.values())

    coco = COCO()
    coco.dataset = peer.coco_dict(truth)
    results = [
        {"image_id": int(image) + 1, "category_id": int(label) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for image, x1, y1, x2, y2, score, label in detections.tolist()
    ]

    def theirs() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            coco.createIndex()
            scorer = COCOeval(coco, coco.loadRes(results), "bbox")
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
        figures["peer"] = scorer.stats

    times = in_turns({"ours": ours}, rounds=3, warm_up=0) | {"peer": seconds(theirs)}
    difference = float(np.abs(np.subtract(figures["ours"], figures["peer"])).max())
    return {"seconds": times, "detections": len(detections), "largest_difference": difference}


def start_up(_: Inputs) -> Figures:
    cases = {"help": ["--help"], "bad_flag": ["--fp61"], "missing_file": ["-f", "missing.py"]}
    command = [sys.executable, REPOSITORY / "tools/train.py"]
    jobs = {name: partial(subprocess.run, [*command, *words], capture_output=True) for name, words in cases.items()}
    return {"seconds": in_turns(jobs, rounds=3)}
