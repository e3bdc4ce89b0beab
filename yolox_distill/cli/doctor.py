"""The `doctor` command."""

import argparse
from typing import TYPE_CHECKING

from loguru import logger

from yolox_distill.assembly.options import TrainOptions
from yolox_distill.cli import arguments
from yolox_distill.cli.train import add_arguments, on_every_rank

if TYPE_CHECKING:
    from yolox_distill.distributed import World

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    def job(options: TrainOptions, world: "World") -> None:
        from yolox_distill.workflows.train import doctor

        doctor(arguments.exp_from(args, required=True), options, world)
        logger.success("Ready to train. Nothing was changed.")

    on_every_rank("doctor", args, job)
