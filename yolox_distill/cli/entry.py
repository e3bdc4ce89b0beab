"""Choosing the command, and turning its outcome into a message and an exit status."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from loguru import logger

from yolox_distill import __version__
from yolox_distill.cli import inference, training
from yolox_distill.cli.allocator import keep_freed_memory
from yolox_distill.cli.arguments import Parser
from yolox_distill.cli.reporting import console, run_reporting_errors
from yolox_distill.cli.yolox_flags import add_yolox_flags
from yolox_distill.errors import naming_the_users_line

# For each command: what adds its arguments, what runs it, and its summary.
COMMANDS = {
    "auto": (training.auto_arguments, training.auto, "go from a dataset and a device to the best model, exported"),
    "train": (training.train_arguments, training.train, "train a student, with or without a teacher"),
    "doctor": (training.train_arguments, training.doctor, "run the checks that precede train's first step"),
    "compare": (training.compare_arguments, training.compare, "train the student alone and distilled, and compare"),
    "eval": (inference.eval_arguments, inference.evaluate, "score a checkpoint on a dataset"),
    "predict": (inference.predict_arguments, inference.predict, "detect objects in images, a video or a stream"),
    "label": (inference.label_arguments, inference.label, "write a teacher's detections as a COCO dataset"),
    "export": (inference.export_arguments, inference.export, "write ONNX, TFLite, a .pt2 or slim weights"),
    "profile": (inference.profile_arguments, inference.profile, "give size and latency, or the sizes within a budget"),
    "new": (training.new_arguments, training.new, "write a starter Exp file"),
    "check-data": (training.check_data_arguments, training.check_data, "count, decode and draw a dataset"),
    "side-by-side": (inference.side_by_side_arguments, inference.side_by_side, "score and draw several checkpoints"),
}


def main(argv: Sequence[str] | None = None, *, command: str | None = None) -> NoReturn:
    """Runs `yolox-distill`, or with `command` one of its commands as a program of its own."""
    keep_freed_memory()
    argv = list(sys.argv[1:] if argv is None else argv)
    program = None
    if command is None:
        command = _top_level_parser().parse_args(argv[:1]).command
        argv, program = argv[1:], f"yolox-distill {command}"
    args = command_parser(command, program).parse_command(argv)
    args.argv = argv
    try:
        with console():
            for note in args.notes:
                logger.info(note)
            sys.exit(run_reporting_errors(naming_the_users_line()(lambda: COMMANDS[command][1](args)), command))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def command_parser(command: str, program: str | None = None) -> Parser:
    add_arguments, _, summary = COMMANDS[command]
    parser = Parser(prog=program, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(command=command)
    add_arguments(parser)
    add_yolox_flags(parser, command)
    return parser


def _top_level_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="yolox-distill", description="Knowledge distillation for YOLOX detectors.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (*_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
