"""The flags and the ending that `predict` and `label` share."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from yolox_distill.cli import arguments
from yolox_distill.errors import UserError
from yolox_distill.text import printable

if TYPE_CHECKING:
    from yolox_distill.exp import Exp
    from yolox_distill.inference.detector import Detector
    from yolox_distill.workflows.sweep import Outcome

_NMS_IOU = 0.45
_BATCH_SIZE = 8


def add_detector_arguments(parser: argparse.ArgumentParser, confidence: float) -> None:
    add = parser.add_argument
    add("--conf", "--threshold", dest="test_conf", metavar="C", help=f"the score threshold (default: {confidence})")
    add("--nms", dest="nmsthre", metavar="T", help=f"the IoU threshold of NMS (default: {_NMS_IOU})")
    add("--tsize", dest="test_size", metavar="N", help="the input size, N or H,W (default: the model's)")
    add("-b", "--batch-size", type=arguments.positive_int, metavar="N", help=f"images a pass (default: {_BATCH_SIZE})")
    arguments.add_precision_arguments(parser)
    add("--legacy", action="store_true", help="it expects normalised RGB, as before August 2021")
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("-f", "--exp_file", "--exp-file", type=arguments.existing_file, metavar="FILE", help="a custom model's Exp")
    choice("-n", "--name", help="the YOLOX recipe of weights that record no size: yolox-nano, -tiny, -s, -m, -l or -x")
    add("overrides", nargs="*", metavar="KEY VALUE", help="Exp settings to change, as in: class_names cat,dog")
    parser.set_defaults(default_confidence=confidence)


def exp_from(args: argparse.Namespace) -> "Exp":
    if args.overrides and Path(args.overrides[0]).exists() and not args.overrides[0].isidentifier():
        raise UserError(f"{args.overrides[0]} is a second source. Give one, or the folder that holds them all.")
    return arguments.exp_from(args, required=False)


def confidence_from(args: argparse.Namespace, exp: "Exp") -> float:
    """An Exp's own thresholds and batch size are for scoring and training, so only flags and overrides count."""
    return exp.test_conf if exp.was_overridden("test_conf") else args.default_confidence


def detector_from(args: argparse.Namespace, exp: "Exp") -> "Detector":
    from yolox_distill.workflows.detectors import load_detector

    return load_detector(
        args.ckpt,
        exp,
        device=args.device,
        fp16=args.fp16,
        bf16=args.bf16,
        legacy=args.legacy,
        confidence=confidence_from(args, exp),
        nms_iou=exp.nmsthre if exp.was_overridden("nmsthre") else _NMS_IOU,
        batch_size=exp.batch_size if exp.was_overridden("batch_size") else _BATCH_SIZE,
    )


def finish(outcome: "Outcome", written: str, unit: str = "image") -> None:
    print(f"{outcome.summary(unit)}\n{printable(written)}")
    if outcome.signal_number:
        logger.warning(f"Stopped early. Only the {unit}s up to number {len(outcome.findings)} are in the results.")
        sys.exit(128 + outcome.signal_number)
