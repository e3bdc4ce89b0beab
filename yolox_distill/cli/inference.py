"""The commands that take a trained network: eval, side-by-side, export, predict and label."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from yolox_distill.assembly import options
from yolox_distill.atomic import unused_file
from yolox_distill.cli import arguments
from yolox_distill.cli.arguments import add_exp_arguments, add_options, exp_from, options_from, output_file
from yolox_distill.errors import UserError
from yolox_distill.inference import BATCH_SIZE, CONFIDENCE, NMS_IOU
from yolox_distill.text import printable

if TYPE_CHECKING:
    from yolox_distill.exp import Exp

_ANY_MODEL = "a checkpoint, an ONNX file, or a release such as yolox-s"
_SIZE = "the input size, N or H,W (default: the model's)"
_SIDE_BY_SIDE_FILE = Path("side_by_side.png")


def eval_arguments(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint(parser, _ANY_MODEL)
    _add_scoring_settings(parser)
    add_options(parser, options.EvalOptions)
    arguments.add_json(parser)
    parser.add_argument("--test", dest="split", action="store_const", const="test", help="the same as --split test")


def evaluate(args: argparse.Namespace) -> None:
    arguments.check_json_output(args)
    from yolox_distill.commands.evaluate import evaluate

    exp = exp_from(args, required=False)
    report = evaluate(_checkpoint(args, exp), exp, options_from(args, options.EvalOptions))
    arguments.print_report(args, report.text, report.figures)


def side_by_side_arguments(parser: argparse.ArgumentParser) -> None:
    check, help = arguments.weights_file, "one for each model"
    parser.add_argument("-c", "--ckpt", type=check, action="append", required=True, metavar="FILE", help=help)
    _add_scoring_settings(parser)
    add_options(parser, options.ScoringOptions)
    help = f"the picture (default: {_SIDE_BY_SIDE_FILE}, numbered if that exists)"
    parser.add_argument("--output", type=output_file, metavar="FILE", help=help)


def side_by_side(args: argparse.Namespace) -> None:
    from yolox_distill.commands.side_by_side import side_by_side

    exp = exp_from(args, required=False)
    output = args.output or (_SIDE_BY_SIDE_FILE if args.overwrite else unused_file(_SIDE_BY_SIDE_FILE))
    table = side_by_side(args.ckpt, output, exp, options_from(args, options.ScoringOptions))
    print(f"\n{table}\n\nTheir detections are drawn in {output}")


def export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint(parser, "a checkpoint, or a release such as yolox-s")
    help = "its ending chooses the format: .onnx, .pt2, .pth or .safetensors (default: yolox.onnx)"
    parser.add_argument("--output", type=output_file, metavar="FILE", help=help)
    parser.add_argument("--output-name", type=output_file, metavar="FILE", help="the same, as YOLOX calls it")
    data = "a dataset, to name nameless classes, to compare the export on, and for --int8 to calibrate and score it"
    add_exp_arguments(parser, "class_names cat,dog", test_size=_SIZE, data_dir=data)
    add_options(parser, options.ExportOptions)
    parser.add_argument("--dynamic", action="store_true", help=argparse.SUPPRESS)


def export(args: argparse.Namespace) -> None:
    if args.dynamic:  # In YOLOX, --batch-size then only sizes the example that is traced.
        args.batch_size = None
    chosen, output = options_from(args, options.ExportOptions), args.output_name or args.output or Path("yolox.onnx")
    if args.output and (args.output_name or not args.output.suffix):
        # In YOLOX, --output names the graph's output, and not the file.
        if str(args.output) != "output":
            raise UserError(
                f"--output {args.output} must be the one file to write, with an ending such as .onnx. YOLOX's "
                "--output NAME is not supported: the graph's output is always named output."
            )
        output = args.output_name or Path("yolox.onnx")
    from yolox_distill.commands.export import export

    exp = exp_from(args, required=False)
    export(_checkpoint(args, exp), output, exp, chosen)


def predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="an image, a folder of images or a video")
    _add_checkpoint(parser, _ANY_MODEL)
    _add_detector_settings(parser, CONFIDENCE)
    add_options(parser, options.PredictOptions)
    # YOLOX's demo is called as: demo.py image --path SOURCE
    parser.add_argument("--path", help=argparse.SUPPRESS)


def predict(args: argparse.Namespace) -> None:
    if args.source == "webcam" and not Path(args.source).exists():
        raise UserError(
            "YOLOX's webcam mode is not supported: cameras are not read. Record a video, and name its file."
        )
    if args.path and args.source not in ("image", "video"):
        raise UserError(f"Both {args.source} and --path {args.path} are given as the source. Leave --path out.")
    source = Path(args.path or args.source).expanduser()
    if not source.exists():
        raise UserError(f"There is no {source}. Name an image, a folder or a video file.")
    from yolox_distill.commands.predict import predict

    exp = _detector_exp(args)
    _finish(*predict(source, _checkpoint(args, exp), exp, options_from(args, options.PredictOptions)))


def label_arguments(parser: argparse.ArgumentParser) -> None:
    add, models = parser.add_argument, f"{_ANY_MODEL}; or hf:facebook/detr-resnet-50 and its like"
    add("folder", type=arguments.existing_path, metavar="FOLDER", help="the images, at any depth")
    add("-c", "--ckpt", "--teacher", type=arguments.model_name, action="append", required=True, help=models)
    _add_detector_settings(parser, options.LABEL_CONFIDENCE)
    add_options(parser, options.LabelOptions)


def label(args: argparse.Namespace) -> None:
    teacher, *others = args.ckpt
    if others:
        raise UserError("label takes one teacher. Give -c once.")
    if str(teacher).startswith("timm:"):
        raise UserError(f"{teacher} gives features, not boxes. Name a detector.")
    from yolox_distill.commands.label import label

    _finish(*label(args.folder, teacher, _detector_exp(args), options_from(args, options.LabelOptions)))


def _add_checkpoint(parser: argparse.ArgumentParser, help: str) -> None:
    help = f"{help} (default: the best of the run that -f, -n or -expn names)"
    parser.add_argument("-c", "--ckpt", type=arguments.weights_file, metavar="FILE", help=help)
    arguments.add_setting_flags(parser, exp_name="without -c, the run folder's name")


def _checkpoint(args: argparse.Namespace, exp: "Exp") -> Path:
    from yolox_distill.assembly.parts import run_folder

    if args.ckpt:
        return args.ckpt
    best = run_folder(exp).best if exp.exp_name else None
    if not (best and best.is_file()):
        raise UserError(f"{f'There is no {best}. ' if best else ''}Name the model with -c FILE.")
    return best


def _add_scoring_settings(parser: argparse.ArgumentParser) -> None:
    add_exp_arguments(
        parser,
        "max_dets 300",
        data_dir="a COCO, Pascal VOC or YOLO dataset",
        batch_size="images a pass",
        test_size=_SIZE,
        test_conf="the score threshold (default: 0.01)",
        nmsthre="the IoU threshold of NMS (default: 0.65)",
        metric="COCO's AP (default), VOC 2007's, or VOC's over all points",
    )


def _add_detector_settings(parser: argparse.ArgumentParser, confidence: float) -> None:
    add_exp_arguments(
        parser,
        "class_names cat,dog",
        batch_size=f"images a pass (default: {BATCH_SIZE})",
        test_size=_SIZE,
        test_conf=f"the score threshold (default: {confidence})",
        nmsthre=f"the IoU threshold of NMS (default: {NMS_IOU})",
    )


def _detector_exp(args: argparse.Namespace) -> "Exp":
    if args.overrides and Path(args.overrides[0]).exists() and not args.overrides[0].isidentifier():
        raise UserError(f"{args.overrides[0]} is a second source. Give one, or the folder that holds them all.")
    return exp_from(args, required=False)


def _finish(summary: str, signal_number: int) -> None:
    print(printable(summary))
    if signal_number:
        sys.exit(128 + signal_number)
