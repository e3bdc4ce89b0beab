"""The `side-by-side` command."""

import argparse
from pathlib import Path

from yolox_distill.cli import arguments
from yolox_distill.cli.evaluate import add_scoring_arguments
from yolox_distill.errors import UserError
from yolox_distill.release_names import named_release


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

    exp, precision = arguments.exp_from(args, required=False), arguments.precision_from(args)
    table, picture = side_by_side(titled(args.ckpt), exp, precision, args.split)
    picture.save(args.output)
    print(f"\n{table}\n\nTheir detections are drawn in {args.output}")


def titled(paths: list[Path]) -> dict[str, Path]:
    """By their runs' folders, where those tell them apart."""
    by_run = {path.name if named_release(path) else path.absolute().parent.name: path for path in paths}
    return by_run if len(by_run) == len(paths) else {str(path): path for path in paths}
