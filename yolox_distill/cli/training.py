"""The commands that train or prepare for it: auto, train, doctor, compare, new and check-data."""

import argparse
import json
import os
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from loguru import logger

from yolox_distill.cli import arguments, launcher
from yolox_distill.cli.arguments import config_from, existing_path, output_file, positive_int
from yolox_distill.cli.reporting import explain, suggest
from yolox_distill.commands.new import write_starter
from yolox_distill.config.options import AutoOptions, CompareOptions, OutputOptions, TimingOptions, TrainOptions
from yolox_distill.errors import UserError
from yolox_distill.exporting.targets import TARGETS
from yolox_distill.text import printable

if TYPE_CHECKING:
    from yolox_distill.distributed import World
    from yolox_distill.exp.run_config import RunConfig

Options = TypeVar("Options", bound=TrainOptions)


def auto_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=existing_path, metavar="DATA", help="a COCO, Pascal VOC or YOLO dataset: its folder, zip or file")
    add("overrides", nargs="*", metavar="KEY VALUE", help="Exp settings to change, as in: seed 1")
    arguments.add_options(parser, AutoOptions)
    arguments.add_json(parser)
    arguments.add_options(parser, OutputOptions)


def auto(args: argparse.Namespace) -> None:
    began, options = time.monotonic(), arguments.options_from(args, AutoOptions)
    arguments.check_json_output(args)
    from yolox_distill.commands.auto import auto
    from yolox_distill.trials.exp_file import starter_exp

    exp = starter_exp()
    exp.merge(args.overrides)
    delivery = auto(args.data, exp, options, began)
    arguments.print_report(args, f"\n{delivery.report()}", delivery.as_json())


def train_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser, TrainOptions)


def train(args: argparse.Namespace) -> None:
    def job(options: TrainOptions, world: "World") -> None:
        from yolox_distill.commands.train import train

        config = config_from(args, needs_exp=not options.int8)
        best = train(config, options, world, with_report=True).best_checkpoint
        if world.is_main:
            suggest("export", "-c", best, *_export_flags(best, args, config, options))

    _on_every_rank(args, TrainOptions, job)


def _export_flags(best: Path, args: argparse.Namespace, config: "RunConfig", options: TrainOptions) -> list[object]:
    """Returns what `export` needs beside the checkpoint, to write the file that this run was trained for."""
    from yolox_distill.checkpoint.contents import load_checkpoint
    from yolox_distill.exp.base import SHAPE_SETTINGS

    target = TARGETS[options.target or "cpu"]
    flags: list[object] = ["--target", target.name] if options.target else []
    flags += ["--int8"] if options.int8 and target.int8 == "optional" else []
    needs_data = options.int8 or target.int8 != "optional"
    flags += ["--data", config.data_dir] if needs_data and config.data_dir else []
    is_custom = config.has_own("get_model") and not load_checkpoint(best).info.architecture
    if args.exp_file and (is_custom or (needs_data and not config.data_dir)):
        pairs = zip(args.overrides[::2], args.overrides[1::2], strict=False)
        shaping = (pair for pair in pairs if pair[0] in SHAPE_SETTINGS or (is_custom and pair[0] in config.own_values))
        flags += ["-f", args.exp_file, *chain.from_iterable(shaping)]
    return flags


def doctor(args: argparse.Namespace) -> None:
    def job(options: TrainOptions, world: "World") -> None:
        from yolox_distill.commands.train import doctor

        doctor(config_from(args, needs_exp=not options.int8), options, world)
        logger.success("Ready to train. Nothing was changed.")
        suggest("train", *args.argv)

    _on_every_rank(args, TrainOptions, job)


def compare_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser, CompareOptions)
    add = parser.add_argument
    help = 'one of several students, as "width 0.125 input_size 192"; or the --json file of profile'
    add("--student", dest="students", type=_student, action="append", default=[], metavar="SETTINGS", help=help)
    arguments.add_json(parser)
    arguments.add_options(parser, TimingOptions)


def compare(args: argparse.Namespace) -> None:
    def job(options: CompareOptions, world: "World") -> None:
        from yolox_distill.commands.compare import compare, compare_students

        given = (config_from(args, needs_exp=True), options, world)
        result = compare_students(students, timing, *given) if students or timing.budget else compare(*given)
        if result:
            arguments.print_report(args, f"\n{result.report()}", result.as_json())
            if checkpoint := result.checkpoint:
                suggest("export", "-c", checkpoint, *_export_flags(checkpoint, args, given[0], options))

    students, timing = list[dict[str, Any]](), arguments.options_from(args, TimingOptions)
    for student in args.students:
        listed, budget = _read_students(student) if isinstance(student, Path) else ([student], None)
        students, timing = students + listed, replace(timing, budget=timing.budget or budget)
    arguments.check_json_output(args)
    _on_every_rank(args, CompareOptions, job)


def _student(text: str) -> Path | dict[str, str]:
    if text.lower().endswith(".json"):
        return arguments.existing_file(text)
    words = text.replace("=", " ").split()
    if not words or len(words) % 2:
        raise argparse.ArgumentTypeError(f'takes pairs in quotes, as "width 0.125 input_size 192", not {text!r}')
    return dict(zip(words[::2], words[1::2], strict=True))


def _read_students(path: Path) -> tuple[list[dict[str, Any]], float | None]:
    """Returns the settings of each model in a report of `profile`, and its budget."""
    try:
        report = json.loads(path.read_bytes())
        students = [dict(model["settings"]) for model in report["models"]]
        budget = report["budget_ms"] and float(report["budget_ms"])
    except (ValueError, KeyError, TypeError):
        students = []
    if not (students and all(students)):
        raise UserError(f"{path} does not list students. Write it with: yolox-distill profile --budget MS --json FILE")
    return students, budget


def new_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=output_file, metavar="FILE", help="the Exp file to write, such as my_exp.py")
    add("--teacher", action="store_true", help="a YOLOX-s teacher (default: a YOLOX-Nano student)")
    add("--data", type=existing_path, metavar="PATH", help="the dataset, which also decides the input size")
    arguments.add_options(parser, OutputOptions)


def new(args: argparse.Namespace) -> None:
    print(printable(write_starter(args.file, "teacher" if args.teacher else "student", args.data, args.overwrite)))


def check_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data_dir", nargs="?", type=existing_path, metavar="PATH", help="a dataset's folder, zip or file")
    arguments.add_exp_file(parser, "an Exp, for its data, size and augmentation (default: the starter student)")
    add("--json", type=output_file, metavar="FILE", help="write the findings here")
    help = "for the sheets (default: YOLOX_outputs/check_data, numbered if that exists)"
    add("--output", type=arguments.output_folder, metavar="FOLDER", help=help)
    arguments.add_options(parser, OutputOptions)
    parser.set_defaults(name=None, overrides=[])


def check_data(args: argparse.Namespace) -> None:
    if not (args.data_dir or args.exp_file):
        raise UserError("Name the dataset, as in: yolox-distill check-data PATH.")
    arguments.check_json_output(args)
    from yolox_distill.commands.check_data import check_data

    source = args.data_dir
    if args.exp_file:
        source = config_from(args).with_overrides({"data_dir": args.data_dir} if args.data_dir else {})
    report, sheets = check_data(source, args.output, overwrite=args.overwrite)
    arguments.print_report(args, "\n".join([report.text(), *(f"Wrote {sheet}" for sheet in sheets)]), report.to_json())
    data = ["--data", args.data_dir] if args.data_dir else []
    suggest(*(["train", "-f", args.exp_file, *data] if args.exp_file else ["auto", args.data_dir]))


def _add_run_arguments(parser: argparse.ArgumentParser, options: type[TrainOptions]) -> None:
    arguments.add_options(parser, options)
    arguments.add_exp_arguments(parser, "max_epoch 20")
    add = parser.add_argument_group("several devices (or start this under torchrun)").add_argument
    add("-d", "--devices", type=_device_count, metavar="N", help="GPUs, or CPU processes, on this machine (default: 1)")
    add("--num_machines", "--num-machines", type=positive_int, default=1, metavar="N")
    add("--machine_rank", "--machine-rank", type=int, default=0, metavar="N", help="this machine's number, from 0")
    add("--dist-url", metavar="URL", help="where the machines meet: tcp://HOST:PORT on machine 0")
    add("--dist-backend", choices=("nccl", "gloo"), help="default: nccl on GPUs, gloo on CPUs")


def _device_count(text: str) -> int:
    """Returns the number of ranks. YOLOX runs in one process for 0 too."""
    return 1 if text == "0" else positive_int(text)


def _on_every_rank(args: argparse.Namespace, kind: type[Options], job: Callable[[Options, "World"], None]) -> None:
    """Runs `job` here, or starts the ranks that the flags ask for, which each come back here and run it."""
    devices, options = args.devices or 1, arguments.options_from(args, kind)
    if not launcher.is_rank() and (devices * args.num_machines > 1 or args.machine_rank):
        launcher.launch([args.command, *args.argv], devices, args.num_machines, args.machine_rank, args.dist_url)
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
