"""The `compare` command."""

import argparse
import json
from typing import TYPE_CHECKING

from yolox_distill.assembly.options import TrainOptions
from yolox_distill.cli import arguments
from yolox_distill.cli.train import add_run_arguments, on_every_rank

if TYPE_CHECKING:
    from yolox_distill.distributed import World


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--distill", dest="recipes", action="append", default=[], metavar="NAMES", help="a recipe; repeat for several")
    add("--seeds", type=arguments.positive_int, default=3, metavar="N", help="runs of each kind (default: 3)")
    add("--split", help="where to score the best checkpoints, such as test (default: where they were chosen)")
    add("--json", type=arguments.output_file, metavar="FILE", help="write the figures here, as fractions")


def run(args: argparse.Namespace) -> None:
    def job(options: TrainOptions, world: "World") -> None:
        from yolox_distill.workflows.compare import compare

        exp = arguments.exp_from(args, required=True)
        comparison = compare(exp, options, args.recipes, args.seeds, args.split, world)
        if comparison:
            print(f"\n{comparison.report()}")
            if args.json:
                args.json.write_text(json.dumps(comparison.as_json(), indent=2) + "\n")

    arguments.check_json_output(args)
    on_every_rank("compare", args, job)
