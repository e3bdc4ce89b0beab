"""The `train` command."""

import argparse
import os
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from yolox_distill.assembly.options import TrainOptions, is_hub_name
from yolox_distill.cli import arguments, launcher
from yolox_distill.cli.arguments import existing_file, existing_path, positive_int, weights_file
from yolox_distill.cli.reporting import explain
from yolox_distill.errors import UserError

if TYPE_CHECKING:
    from yolox_distill.distributed import World


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--distill", metavar="NAMES", help="the methods, with weights if you like: objectness,cwd=4")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_exp_arguments(parser)
    arguments.add_precision_arguments(parser)
    add = parser.add_argument
    add(
        "--teacher",
        "--T_model_file",
        action="append",
        type=_teacher,
        metavar="FILE",
        help="a checkpoint, a release (yolox-l), timm:NAME or hf:NAME; repeat for several",
    )
    add(
        "--teacher-exp",
        "--teacher_exp_file",
        action="append",
        type=existing_file,
        metavar="FILE",
        help="its Exp, for a custom network; repeat in the order of the checkpoints",
    )
    add(
        "--unlabeled",
        dest="unlabeled_dir",
        type=existing_path,
        metavar="DIR",
        help="raw images for the teacher to teach on",
    )
    add("-c", "--ckpt", dest="checkpoint", type=weights_file, metavar="FILE", help="weights to fine-tune, or a release")
    add("--legacy", action="store_true", help="the teacher and -c expect normalised RGB, as before August 2021")
    add("-expn", "--experiment-name", dest="exp_name", metavar="NAME", help="the run folder's name")
    add("--seed", metavar="N", help="default: drawn at random, and recorded")
    add("--resume", action="store_true", help="continue the run from its latest checkpoint, or from -c")
    add("--allow-changes", action="store_true", help="resume although the settings, teacher or data differ")
    add("--cache", nargs="?", choices=arguments.CACHE_KINDS, help="decode the images once (default: into ram)")
    add("--accumulate", type=positive_int, default=1, metavar="N", help="run each batch in N parts, to save memory")
    add("--compile", action="store_true", help="torch.compile student and teacher")
    add("-l", "--logger", dest="tracker", choices=("tensorboard", "mlflow", "wandb"), default="tensorboard")

    add = parser.add_argument_group("several devices (or start this under torchrun)").add_argument
    add("-d", "--devices", type=positive_int, metavar="N", help="GPUs, or CPU processes, on this machine (default: 1)")
    add("--num_machines", "--num-machines", type=positive_int, default=1, metavar="N")
    add("--machine_rank", "--machine-rank", type=int, default=0, metavar="N", help="this machine's number, from 0")
    add("--dist-url", metavar="URL", help="where the machines meet: tcp://HOST:PORT on machine 0")
    add("--dist-backend", choices=("nccl", "gloo"), help="default: nccl on GPUs, gloo on CPUs")


def _teacher(text: str) -> str | Path:
    return text if is_hub_name(text) else weights_file(text)


def options_from(args: argparse.Namespace) -> TrainOptions:
    return TrainOptions(
        **{field.name: getattr(args, field.name) for field in fields(TrainOptions) if field.name in args}
    )


def run(args: argparse.Namespace) -> None:
    def job(options: TrainOptions, world: "World") -> None:
        from yolox_distill.assembly.teachers import has_teacher
        from yolox_distill.workflows.train import train

        exp = arguments.exp_from(args, required=True)
        if exp.was_overridden("distill") and not has_teacher(exp, options):
            raise UserError("Distillation would never run without a teacher. Pass --teacher FILE, or drop --distill.")
        train(exp, options, world)

    on_every_rank("train", args, job)


def on_every_rank(command: str, args: argparse.Namespace, job: Callable[[TrainOptions, "World"], None]) -> None:
    """Runs `job` here, or starts the ranks that the flags ask for, which each come back here and run it."""
    devices, options = args.devices or 1, options_from(args)
    if not launcher.is_rank() and (devices * args.num_machines > 1 or args.machine_rank):
        launcher.launch([command, *args.argv], devices, args.num_machines, args.machine_rank, args.dist_url)
        return
    launcher.end_with_launcher()
    from yolox_distill.cli.ranks import joined, rank_device
    from yolox_distill.distributed import ALONE

    if not launcher.is_rank():
        job(options, ALONE)
        return
    url = os.environ.get(launcher.URL_VARIABLE, "env://")
    with joined(url, args.dist_backend, args.device, explain) as world:
        if args.devices not in (None, world.local_size):
            raise UserError(
                f"-d {args.devices} contradicts torchrun's {world.local_size} ranks a machine. Leave -d out."
            )
        job(replace(options, device=rank_device(args.device)), world)
