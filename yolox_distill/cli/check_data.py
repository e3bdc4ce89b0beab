"""The `check-data` command."""

import argparse

from yolox_distill.assembly.options import OutputOptions
from yolox_distill.cli import arguments
from yolox_distill.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data_dir", nargs="?", type=arguments.existing_path, metavar="PATH", help="a dataset's folder, zip or file")
    arguments.add_exp_file(parser, "an Exp, for its data and augmentation")
    add("--json", type=arguments.output_file, metavar="FILE", help="write the findings here")
    help = "for the two sheets (default: YOLOX_outputs/check_data, numbered if that exists)"
    add("--output", type=arguments.output_folder, metavar="FOLDER", help=help)
    arguments.add_options(parser, OutputOptions)
    parser.set_defaults(name=None, overrides=[])


def run(args: argparse.Namespace) -> None:
    if not (args.data_dir or args.exp_file):
        raise UserError("Name the dataset, as in: yolox-distill check-data PATH.")
    arguments.check_json_output(args)
    from yolox_distill.commands.check_data import check_data

    report, sheets = check_data(arguments.exp_from(args, required=False), args.output, overwrite=args.overwrite)
    arguments.print_report(args, "\n".join([report.text(), *(f"Wrote {sheet}" for sheet in sheets)]), report.to_json())
