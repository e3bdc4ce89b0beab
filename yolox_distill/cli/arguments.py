"""The parser, and the flags that several commands share."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from yolox_distill.errors import UserError, suggestion
from yolox_distill.release_names import named_release, remedy_for_missing

if TYPE_CHECKING:
    from yolox_distill.exp import Exp
    from yolox_distill.precision import Precision

CACHE_KINDS = ("ram", "disk")
# Flags that are shorthand for a setting, by where argparse stores them.
_SETTING_FLAGS = (
    "data_dir",
    "unlabeled_dir",
    "batch_size",
    "exp_name",
    "seed",
    "distill",
    "test_size",
    "test_conf",
    "nmsthre",
    "metric",
)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str | None, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)

    def parse_command(self, argv: Sequence[str]) -> argparse.Namespace:
        """Takes overrides before, between or after the flags."""
        following = [*argv[1:], None]
        # A bare --cache must not swallow the override that follows it.
        words = [
            "--cache=ram" if word == "--cache" and after not in CACHE_KINDS else word
            for word, after in zip(argv, following, strict=False)
        ]
        args, unknown = self.parse_known_intermixed_args(words)
        if unknown:
            flag = unknown[0].partition("=")[0]
            known = [name for name in self._option_string_actions if name.startswith("--")]
            self.error(f"unrecognised argument {flag}. {suggestion(flag, known)}")
        return args

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee {self.prog} --help.\n")


def existing_path(text: str) -> Path:
    path = Path(text).expanduser()
    if not path.exists():
        raise argparse.ArgumentTypeError(f"there is no {path}. Check the path.")
    return path


def existing_file(text: str) -> Path:
    path = existing_path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder. Name the file.")
    return path


def weights_file(text: str) -> Path:
    """An existing file, or the name of one of Megvii's releases."""
    path = Path(text).expanduser()
    if named_release(path):
        return path
    if not path.exists():
        raise argparse.ArgumentTypeError(f"there is no {path}. {remedy_for_missing(path)}")
    return existing_file(text)


def output_file(text: str) -> Path:
    path = Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist. Create it first.")
    return path


def positive_int(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def add_exp_arguments(parser: argparse.ArgumentParser) -> None:
    add_exp_choice(parser, "the Exp file", "a YOLOX recipe: yolox-nano, -tiny, -s, -m, -l or -x")
    add_data(parser, "a COCO, Pascal VOC or YOLO dataset")
    add_batch_size(parser, "images a step, over all devices together")
    add_overrides(parser, "max_epoch 20")


def add_exp_choice(parser: argparse.ArgumentParser, file_help: str, name_help: str) -> None:
    choice = parser.add_mutually_exclusive_group()
    add_exp_file(choice, file_help)
    choice.add_argument("-n", "--name", help=name_help)


def add_exp_file(parser: argparse._ActionsContainer, help: str) -> None:
    parser.add_argument("-f", "--exp_file", "--exp-file", type=existing_file, metavar="FILE", help=help)


def add_data(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--data", dest="data_dir", type=existing_path, metavar="PATH", help=help)


def add_batch_size(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("-b", "--batch-size", type=positive_int, metavar="N", help=help)


def add_overrides(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help=f"Exp settings to change, as in: {example}")


def add_checkpoint(parser: argparse.ArgumentParser, help: str, action: str = "store") -> None:
    parser.add_argument("-c", "--ckpt", type=weights_file, action=action, required=True, metavar="FILE", help=help)


def add_test_size(parser: argparse.ArgumentParser, owner: str) -> None:
    help = f"the input size, N or H,W (default: the {owner}'s)"
    parser.add_argument("--tsize", dest="test_size", metavar="N", help=help)


def add_legacy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--legacy", action="store_true", help="it expects normalised RGB, as before August 2021")


def add_precision_arguments(parser: argparse.ArgumentParser) -> None:
    half = parser.add_mutually_exclusive_group()
    half.add_argument("--fp16", action="store_true", help="mixed precision in float16")
    half.add_argument("--bf16", action="store_true", help="mixed precision in bfloat16")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: one GPU if there is one, else the CPU)")


def check_json_output(args: argparse.Namespace) -> None:
    """A report may replace an earlier one, but no input, be it named or found inside the dataset's folder."""
    if not (args.json and args.json.is_file()):
        return
    for name, value in vars(args).items():
        for path in value if isinstance(value, list) else [value]:
            if name != "json" and isinstance(path, Path) and path.exists() and path.samefile(args.json):
                raise UserError(f"--json {args.json} is an input of this command. Give it another name.")
    if not _is_empty_or_report(args.json):
        raise UserError(f"--json {args.json} exists and is not a report. Give it another name, or delete the file.")


def _is_empty_or_report(file: Path) -> bool:
    try:
        document = json.loads(file.read_bytes().strip() or b"{}")
    except (ValueError, RecursionError):
        return False
    coco_lists = ("images", "annotations", "categories")
    return isinstance(document, dict) and not any(isinstance(document.get(key), list) for key in coco_lists)


def exp_from(args: argparse.Namespace, *, required: bool) -> "Exp":
    """The Exp that -f or -n names, or else a plain one, with the flags and overrides applied."""
    from yolox_distill.exp import Exp, get_exp

    exp = get_exp(args.exp_file, args.name) if required or args.exp_file or args.name else Exp()
    flags = {key: getattr(args, key, None) for key in _SETTING_FLAGS}
    exp.merge([word for key, value in flags.items() if value is not None for word in (key, str(value))])
    exp.merge(args.overrides)
    return exp


def precision_from(args: argparse.Namespace) -> "Precision":
    from yolox_distill.precision import Precision

    return Precision.choose(args.device, fp16=args.fp16, bf16=args.bf16)
