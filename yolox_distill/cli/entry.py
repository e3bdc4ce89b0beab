"""Choosing the command, and turning its outcome into a message and an exit status."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from yolox_distill import __version__
from yolox_distill.allocator import keep_freed_memory
from yolox_distill.cli.arguments import Parser
from yolox_distill.cli.reporting import run_reporting_errors, set_up_console
from yolox_distill.user_code import naming_the_users_line

# Each module has add_arguments(parser) and run(args).
COMMANDS = {
    "train": ("train", "train a student, with or without a teacher"),
    "doctor": ("doctor", "run the checks that precede the first step, with the arguments of train"),
    "compare": ("compare", "train the student alone and distilled, and tell whether distillation helped"),
    "eval": ("evaluate", "score a checkpoint on a dataset"),
    "predict": ("predict", "detect objects in an image, a folder or a video"),
    "label": ("label", "write a teacher's detections on a folder of images as a COCO dataset"),
    "export": ("export", "write the student as ONNX, as a torch.export program or as slim weights"),
    "new": ("new", "write a starter Exp file"),
    "check-data": ("check_data", "count, decode and draw a dataset, without training"),
    "side-by-side": ("side_by_side", "score several checkpoints and draw their detections"),
}


def main(argv: Sequence[str] | None = None, *, command: str | None = None) -> NoReturn:
    """Runs `yolox-distill`, or with `command` one of its commands as a program of its own."""
    argv = list(sys.argv[1:] if argv is None else argv)
    program = None
    if command is None:
        command = _top_level_parser().parse_args(argv[:1]).command
        argv, program = argv[1:], f"yolox-distill {command}"
    module_name, summary = COMMANDS[command]
    module = importlib.import_module(f"{__package__}.{module_name}")
    parser = Parser(prog=program, description=f"{summary[0].upper()}{summary[1:]}.")
    module.add_arguments(parser)
    args = parser.parse_command(argv)
    args.argv = argv
    set_up_console()
    keep_freed_memory()
    try:
        sys.exit(run_reporting_errors(naming_the_users_line()(lambda: module.run(args))))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _top_level_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="yolox-distill", description="Knowledge distillation for YOLOX detectors.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
