"""The `predict` command."""

import argparse
from pathlib import Path

from loguru import logger

from yolox_distill.cli import arguments, detecting
from yolox_distill.errors import UserError
from yolox_distill.inference.defaults import CONFIDENCE

_YOLOX_MODES = ("image", "video")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="an image, a folder of images or a video")
    arguments.add_checkpoint(parser, "a checkpoint, an ONNX file, or a release such as yolox-s")
    add("--output", type=Path, metavar="FOLDER", help="for the results (default: YOLOX_outputs/predict/<source>)")
    add("--no-pictures", action="store_true", help="write only the detections")
    add("--font", type=arguments.existing_file, metavar="FILE", help="a font for the class names, tried first")
    detecting.add_detector_arguments(parser, CONFIDENCE)
    # YOLOX's demo is called as: demo.py image --path SOURCE --save_result
    add("--path", help=argparse.SUPPRESS)
    add("--save_result", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    source = _source(args)
    from yolox_distill.inference.drawing import Fonts
    from yolox_distill.inference.passes import DetectionPass
    from yolox_distill.workflows.predict import plan_prediction, predict

    exp, fonts = detecting.exp_from(args), Fonts(args.font)
    folder = args.output or Path(exp.output_dir, "predict", source.resolve().name)
    plan = plan_prediction(source, folder.expanduser(), draws=not args.no_pictures)
    detector = detecting.detector_from(args, exp)
    logger.info(f"Detecting in {source} with {detector}")
    outcome = predict(plan, DetectionPass(detector, str(args.ckpt)), fonts)
    first, *others = plan.names.values()
    drawn = "the pictures beside it" if others else plan.folder / first
    written = f"Wrote {outcome.output}{f' and {drawn}' if plan.draws else ''}"
    detecting.finish(outcome, written, "frame" if plan.is_video else "image")


def _source(args: argparse.Namespace) -> Path:
    if args.path and args.source not in _YOLOX_MODES:
        raise UserError(f"Both {args.source} and --path {args.path} are given as the source. Leave --path out.")
    source = Path(args.path or args.source).expanduser()
    if not source.exists():
        raise UserError(f"There is no {source}. Name an image, a folder or a video file; cameras are not read.")
    return source
