"""The commands that take a network: eval, side-by-side, export, predict, label and profile."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from yolox_distill.atomic import unused_file
from yolox_distill.cli import arguments
from yolox_distill.cli.arguments import add_exp_arguments, add_options, config_from, options_from, output_file
from yolox_distill.cli.reporting import suggest
from yolox_distill.config import options
from yolox_distill.errors import UserError
from yolox_distill.exporting.targets import TARGETS
from yolox_distill.inference.sources import Source, is_url
from yolox_distill.release_names import named_release
from yolox_distill.text import printable

if TYPE_CHECKING:
    from yolox_distill.exp.run_config import RunConfig

_ANY_MODEL = "a checkpoint, an ONNX or TFLite file, or a release such as yolox-s"
_PROFILED_PRESETS = ("yolox-nano", "yolox-s")
_SIDE_BY_SIDE_FILE = Path("side_by_side.png")


def eval_arguments(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint(parser, _ANY_MODEL)
    add_exp_arguments(parser, "max_dets 300")
    add_options(parser, options.EvalOptions)
    arguments.add_json(parser)
    parser.add_argument("--test", dest="split", action="store_const", const="test", help="the same as --split test")


def evaluate(args: argparse.Namespace) -> None:
    arguments.check_json_output(args)
    from yolox_distill.commands.evaluate import evaluate

    config = config_from(args)
    model = _checkpoint(args, config)
    report = evaluate(model, config, options_from(args, options.EvalOptions))
    arguments.print_report(args, report.text, report.figures)
    _suggest_export_or(args, model, "predict", "IMAGES_OR_VIDEO", "-c", model)


def side_by_side_arguments(parser: argparse.ArgumentParser) -> None:
    check, help = arguments.weights_file, "one for each model"
    parser.add_argument("-c", "--ckpt", type=check, action="append", required=True, metavar="FILE", help=help)
    add_exp_arguments(parser, "max_dets 300")
    add_options(parser, options.ScoringOptions)
    help = f"the picture (default: {_SIDE_BY_SIDE_FILE}, numbered if that exists)"
    parser.add_argument("--output", type=output_file, metavar="FILE", help=help)


def side_by_side(args: argparse.Namespace) -> None:
    from yolox_distill.commands.side_by_side import side_by_side

    config = config_from(args)
    output = args.output or (_SIDE_BY_SIDE_FILE if args.overwrite else unused_file(_SIDE_BY_SIDE_FILE))
    table = side_by_side(args.ckpt, output, config, options_from(args, options.ScoringOptions))
    print(f"\n{table}\n\nTheir detections are drawn in {output}")
    suggest("export", "-c", "THE_BEST_OF_THEM")


def export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint(parser, "a checkpoint, or a release such as yolox-s")
    help = "its ending chooses the format: .onnx, .tflite, .pt2, .pth or .safetensors (default: yolox.onnx)"
    parser.add_argument("--output", type=output_file, metavar="FILE", help=help)
    parser.add_argument("--output-name", type=output_file, metavar="FILE", help="the same, as YOLOX calls it")
    add_exp_arguments(parser, "class_names cat,dog")
    add_options(parser, options.ExportOptions)
    parser.add_argument("--dynamic", action="store_true", help=argparse.SUPPRESS)


def export(args: argparse.Namespace) -> None:
    if args.dynamic:  # In YOLOX, --batch-size then only sizes the example that is traced.
        args.batch_size = None
    chosen = options_from(args, options.ExportOptions)
    default = Path(f"yolox{TARGETS[chosen.target or 'cpu'].suffix}")
    output = args.output_name or args.output or default
    if args.output and (args.output_name or not args.output.suffix):
        # In YOLOX, --output names the graph's output, and not the file.
        if str(args.output) != "output":
            raise UserError(
                f"--output {args.output} must be the one file to write, with an ending such as .onnx. YOLOX's "
                "--output NAME is not supported: the graph's output is always named output."
            )
        output = args.output_name or default
    from yolox_distill.commands.export import export

    config = config_from(args, int8=chosen.runs_in_int8)
    export(_checkpoint(args, config), output, config, chosen)
    # No command opens a .pt2, and `export` itself says how to build a file for RKNN.
    if output.suffix.lower() != ".pt2" and chosen.target != "rknn":
        is_whole = output.suffix.lower() in (".onnx", ".tflite")
        suggest("predict", "IMAGES_OR_VIDEO", "-c", output, *([] if is_whole else _network_flags(args)))


def predict_arguments(parser: argparse.ArgumentParser) -> None:
    help = "an image, a folder of images, a video, an rtsp:// or http:// URL, or a camera's number"
    parser.add_argument("source", metavar="SOURCE", help=help)
    _add_checkpoint(parser, _ANY_MODEL)
    add_exp_arguments(parser, "class_names cat,dog")
    add_options(parser, options.PredictOptions)
    # YOLOX's demo is called as: demo.py image --path SOURCE, or demo.py webcam --camid 0
    parser.add_argument("--path", help=argparse.SUPPRESS)
    parser.add_argument("--camid", type=int, help=argparse.SUPPRESS)


def predict(args: argparse.Namespace) -> None:
    if args.path and args.source not in ("image", "video"):
        raise UserError("Both a source and --path are given. Leave --path out.")
    if args.camid is not None and args.source != "webcam":
        raise UserError("Both a source and --camid are given. Name the camera as the source, as in: predict 0")
    is_webcam = args.source == "webcam" and (args.camid is not None or not Path("webcam").exists())
    source = Source.of((args.camid or 0) if is_webcam else args.path or args.source)
    chosen = options_from(args, options.PredictOptions)
    from yolox_distill.commands.predict import predict

    config = _detector_config(args)
    model = _checkpoint(args, config)
    _finish(*predict(source, model, config, chosen))
    _suggest_export_or(args, model, "profile", model)


def label_arguments(parser: argparse.ArgumentParser) -> None:
    add, models = parser.add_argument, f"{_ANY_MODEL}; or hf:facebook/detr-resnet-50 and its like"
    add("folder", type=arguments.existing_path, metavar="FOLDER", help="the images, at any depth")
    add("-c", "--ckpt", "--teacher", type=arguments.model_name, action="append", required=True, help=models)
    add_exp_arguments(parser, "class_names cat,dog")
    add_options(parser, options.LabelOptions)


def label(args: argparse.Namespace) -> None:
    teacher, *others = args.ckpt
    if others:
        raise UserError("label takes one teacher. Give -c once.")
    if str(teacher).startswith("timm:"):
        raise UserError(f"{teacher} gives features, not boxes. Name a detector.")
    from yolox_distill.commands.label import label

    _finish(*label(args.folder, teacher, _detector_config(args), options_from(args, options.LabelOptions)))


def profile_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    help = "Exp files, presets such as yolox-s, checkpoints or exported files; then settings, as in: num_classes 3"
    add("overrides", nargs="*", metavar="MODEL", help=help)
    arguments.add_exp_file(parser, "an Exp; it builds -c")
    add("-n", "--name", dest="names", action="append", default=[], metavar="NAME", help="a preset")
    add("-c", "--ckpt", type=arguments.weights_file, action="append", default=[], metavar="FILE", help="a checkpoint")
    arguments.add_setting_flags(parser)
    add_options(parser, options.ProfileOptions)
    arguments.add_json(parser)


def profile(args: argparse.Namespace) -> None:
    timing, words = options_from(args, options.ProfileOptions), args.overrides
    # A setting's name is an identifier, and of the models only one preset's name is.
    count = next((at for at, word in enumerate(words) if word.isidentifier() and not _is_name(word)), len(words))
    names = [*args.names, *(word for word in words[:count] if _is_name(word))]
    files = [Path(word).expanduser() for word in words[:count] if not _is_name(word)]
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"There is no file {missing[0]}. Name an Exp file, a checkpoint, an export or a preset.")
    args.overrides, args.files = words[count:], files
    arguments.check_json_output(args)
    from yolox_distill.commands.profile import Subject, profile

    def subject(title: object, file: Path | None = None, **exp: object) -> Subject:
        chosen = argparse.Namespace(**vars(args) | {"exp_file": None, "name": None} | exp)
        return Subject(str(title), config_from(chosen), file)

    files = [*files, args.exp_file] if args.exp_file and not args.ckpt else files
    if not (names or files or args.ckpt):
        if not timing.budget:
            raise UserError("Name what to profile, as in: yolox-distill profile yolox-nano exps/student.py model.onnx")
        names = list(_PROFILED_PRESETS)
    subjects = [subject(name, name=name) for name in names]
    subjects += [subject(file, exp_file=file) if file.suffix == ".py" else subject(file, file) for file in files]
    subjects += [subject(file, file, exp_file=args.exp_file) for file in args.ckpt]
    result = profile(subjects, timing)
    arguments.print_report(args, f"\n{result.report()}", result.as_json())


def _is_name(word: str) -> bool:
    return word == "yolov3" or bool(named_release(word))


def _add_checkpoint(parser: argparse.ArgumentParser, help: str) -> None:
    help = f"{help} (default: the best of the run that -f, -n or -expn names)"
    parser.add_argument("-c", "--ckpt", type=arguments.weights_file, metavar="FILE", help=help)


def _checkpoint(args: argparse.Namespace, config: "RunConfig") -> Path:
    if args.ckpt:
        return args.ckpt
    best = config.run_folder.best if config.exp_name else None
    if not (best and best.is_file()):
        raise UserError(f"{f'There is no {best}. ' if best else ''}Name the model with -c FILE.")
    return best


def _suggest_export_or(args: argparse.Namespace, model: Path, *for_an_export: object) -> None:
    from yolox_distill.inference.opening import is_exported

    suggest(*(for_an_export if is_exported(model) else ["export", "-c", model, *_network_flags(args)]))


def _network_flags(args: argparse.Namespace) -> list[object]:
    """Returns those of this command's flags that another one needs to open the same network."""
    given = {"-f": args.exp_file, "-n": args.name, "--tsize": args.test_size}
    named = [word for flag, value in given.items() if value for word in (flag, value)]
    return named + ["--legacy"] * args.legacy


def _detector_config(args: argparse.Namespace) -> "RunConfig":
    if any(map(is_url, args.overrides)):
        raise UserError("A URL is given as a second source. Give one source.")
    if args.overrides and Path(args.overrides[0]).exists() and not args.overrides[0].isidentifier():
        raise UserError(f"{args.overrides[0]} is a second source. Give one, or the folder that holds them all.")
    return config_from(args)


def _finish(summary: str, signal_number: int) -> None:
    print(printable(summary))
    if signal_number:
        sys.exit(128 + signal_number)
