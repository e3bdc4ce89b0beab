"""The flags and the ending that `predict` and `label` share."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from yolox_distill.cli import arguments
from yolox_distill.errors import UserError
from yolox_distill.inference.defaults import BATCH_SIZE, NMS_IOU
from yolox_distill.text import printable

if TYPE_CHECKING:
    from yolox_distill.exp import Exp
    from yolox_distill.inference.detector import Detector
    from yolox_distill.inference.passes import Outcome


def add_detector_arguments(parser: argparse.ArgumentParser, confidence: float) -> None:
    add = parser.add_argument
    add("--conf", "--threshold", dest="test_conf", metavar="C", help=f"the score threshold (default: {confidence})")
    add("--nms", dest="nmsthre", metavar="T", help=f"the IoU threshold of NMS (default: {NMS_IOU})")
    arguments.add_test_size(parser, "model")
    arguments.add_batch_size(parser, f"images a pass (default: {BATCH_SIZE})")
    arguments.add_precision_arguments(parser)
    arguments.add_legacy(parser)
    recipes = "the YOLOX recipe of weights that record no size: yolox-nano, -tiny, -s, -m, -l or -x"
    arguments.add_exp_choice(parser, "a custom model's Exp", recipes)
    arguments.add_overrides(parser, "class_names cat,dog")
    parser.set_defaults(default_confidence=confidence)


def exp_from(args: argparse.Namespace) -> "Exp":
    if args.overrides and Path(args.overrides[0]).exists() and not args.overrides[0].isidentifier():
        raise UserError(f"{args.overrides[0]} is a second source. Give one, or the folder that holds them all.")
    return arguments.exp_from(args, required=False)


def confidence_from(args: argparse.Namespace, exp: "Exp") -> float:
    """An Exp's own thresholds and batch size are for scoring and training, so only flags and overrides count."""
    return exp.test_conf if exp.was_overridden("test_conf") else args.default_confidence


def detector_from(args: argparse.Namespace, exp: "Exp") -> "Detector":
    from yolox_distill.assembly.networks import load_detector

    return load_detector(
        args.ckpt,
        exp,
        device=args.device,
        fp16=args.fp16,
        bf16=args.bf16,
        legacy=args.legacy,
        confidence=confidence_from(args, exp),
        nms_iou=exp.nmsthre if exp.was_overridden("nmsthre") else NMS_IOU,
        batch_size=exp.batch_size if exp.was_overridden("batch_size") else BATCH_SIZE,
    )


def finish(outcome: "Outcome", written: str, unit: str = "image") -> None:
    print(f"{outcome.summary(unit)}\n{printable(written)}")
    if outcome.signal_number:
        logger.warning(f"Stopped early. Only the {unit}s up to number {len(outcome.findings)} are in the results.")
        sys.exit(128 + outcome.signal_number)
