"""The `label` command."""

import argparse
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from yolox_distill.cli import arguments, detecting
from yolox_distill.errors import UserError

if TYPE_CHECKING:
    from yolox_distill.exp import Exp
    from yolox_distill.inference.hub_detector import HubDetector

_CONFIDENCE = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=arguments.existing_path, metavar="FOLDER", help="the images, at any depth")
    add(
        "-c",
        "--ckpt",
        "--teacher",
        type=_teacher,
        action="append",
        dest="teachers",
        required=True,
        metavar="MODEL",
        help="a checkpoint, an ONNX file, a release such as yolox-l, or hf:facebook/detr-resnet-50 and its like",
    )
    add(
        "--output",
        type=arguments.output_file,
        default="model_labels.json",
        metavar="FILE",
        help="the COCO file (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="replace that file if it exists")
    detecting.add_detector_arguments(parser, _CONFIDENCE)


def run(args: argparse.Namespace) -> None:
    args.ckpt, *others = args.teachers
    if others:
        raise UserError("label takes one teacher. Give -c once.")
    _check_output(args.output, args.overwrite)
    from yolox_distill.data.unlabeled import image_files
    from yolox_distill.inference.passes import DetectionPass
    from yolox_distill.workflows.label import label

    exp, files = detecting.exp_from(args), image_files(args.folder)
    detector = _hub_detector(args, exp) if isinstance(args.ckpt, str) else detecting.detector_from(args, exp)
    logger.info(f"Labelling {args.folder} with {args.ckpt}, {len(detector.classes)} classes, in {detector.precision}")
    outcome = label(files, DetectionPass(detector, str(args.ckpt)), args.output)
    advice = f"Look at the labels with: yolox-distill check-data {shlex.quote(str(outcome.output))}"
    advice = "To use it as it is, rename it to end in .json." if outcome.signal_number else advice
    detecting.finish(outcome, f"Wrote {outcome.output}. {advice}")


def _teacher(text: str) -> str | Path:
    """A hub name stays text."""
    if text.startswith("timm:"):
        raise argparse.ArgumentTypeError(f"{text} gives features, not boxes. Name a detector.")
    return text if text.startswith("hf:") else arguments.weights_file(text)


def _check_output(output: Path, overwrite: bool) -> None:
    if output.suffix.lower() != ".json":
        raise UserError(f"--output {output} must end in .json.")
    if output.exists() and not overwrite:
        raise UserError(f"{output} exists, and may hold corrected labels. Name another --output, or pass --overwrite.")
    if not os.access(output.parent, os.W_OK):
        raise UserError(f"The folder {output.parent.absolute()} cannot be written. Name another --output.")


def _hub_detector(args: argparse.Namespace, exp: "Exp") -> "HubDetector":
    from yolox_distill.inference.hub_detector import HubDetector

    only_yolox = {
        "--nms": args.nmsthre,
        "-b": args.batch_size,
        "--legacy": args.legacy,
        "-f": args.exp_file,
        "-n": args.name,
        " ".join(args.overrides): args.overrides,
    }
    if given := [flag for flag, value in only_yolox.items() if value]:
        raise UserError(f"{given[0]} does not apply to {args.ckpt}. Leave it out.")
    exp.check()
    size = exp.test_size if args.test_size else None
    return HubDetector(args.ckpt, arguments.precision_from(args), detecting.confidence_from(args, exp), size)
