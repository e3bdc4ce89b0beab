"""The `train` command."""

import argparse
from dataclasses import fields

from yolox_distill.cli import arguments
from yolox_distill.cli.arguments import existing_file, positive_int
from yolox_distill.errors import UserError
from yolox_distill.workflows.options import TrainOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_exp_arguments(parser)
    arguments.add_precision_arguments(parser)
    add = parser.add_argument
    add("--teacher", "--T_model_file", type=existing_file, metavar="FILE", help="the teacher's checkpoint")
    add(
        "--teacher-exp",
        "--teacher_exp_file",
        type=existing_file,
        metavar="FILE",
        help="its Exp, for a custom network",
    )
    add("--distill", metavar="NAMES", help="the methods, as in: cwd,objectness")
    add("-c", "--ckpt", dest="checkpoint", type=existing_file, metavar="FILE", help="weights to fine-tune")
    add("-expn", "--experiment-name", dest="exp_name", metavar="NAME", help="the run folder's name")
    add("--seed", metavar="N", help="default: drawn at random, and recorded")
    add("--resume", action="store_true", help="continue the run from its latest checkpoint, or from -c")
    add("--allow-changes", action="store_true", help="resume although the settings, teacher or data differ")
    add("--cache", nargs="?", choices=arguments.CACHE_KINDS, help="decode the images once (default: into ram)")
    add(
        "--accumulate",
        type=positive_int,
        default=1,
        metavar="N",
        help="run each batch in N parts, to save memory",
    )
    add(
        "-d",
        "--devices",
        type=positive_int,
        default=1,
        metavar="N",
        help="GPUs, or CPU processes, on this machine",
    )


def options_from(args: argparse.Namespace) -> TrainOptions:
    return TrainOptions(
        **{field.name: getattr(args, field.name) for field in fields(TrainOptions) if field.name in args}
    )


def run(args: argparse.Namespace) -> None:
    if args.devices > 1:
        raise UserError("Training on several devices is not there yet. Pass -d 1.")
    exp = arguments.exp_from(args, required=True)
    from yolox_distill.workflows.train import train

    train(exp, options_from(args))
