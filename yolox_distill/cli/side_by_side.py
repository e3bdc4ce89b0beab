"""The `side-by-side` command."""

import argparse
from pathlib import Path

from yolox_distill.cli import arguments
from yolox_distill.cli.evaluate import add_scoring_arguments
from yolox_distill.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser, "one for each model", action="append")
    add_scoring_arguments(parser)
    parser.add_argument(
        "--output",
        type=arguments.output_file,
        default=Path("side_by_side.png"),
        metavar="FILE",
        help="the picture",
    )


def run(args: argparse.Namespace) -> None:
    if args.output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--output {args.output} must end in .png or .jpg.")
    from yolox_distill.workflows.side_by_side import side_by_side

    by_run = {path.absolute().parent.name: path for path in args.ckpt}
    checkpoints = by_run if len(by_run) == len(args.ckpt) else {str(path): path for path in args.ckpt}
    exp, precision = arguments.exp_from(args, required=False), arguments.precision_from(args)
    table, picture = side_by_side(checkpoints, exp, precision, args.split)
    picture.save(args.output)
    print(f"\n{table}\n\nTheir detections are drawn in {args.output}")
