"""The `doctor` command."""

import argparse

from loguru import logger

from yolox_distill.cli import arguments
from yolox_distill.cli.train import add_arguments, options_from

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    from yolox_distill.workflows.train import doctor

    doctor(arguments.exp_from(args, required=True), options_from(args))
    logger.success("Ready to train. Nothing was changed.")
