"""The parser, the checks of paths, and the flags that several commands share, --json among them."""

import argparse
import json
import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, get_args, get_origin

from yolox_distill.atomic import MARK_KEY, check_output, mark_of, write_whole
from yolox_distill.config.options import OneOrMore, Texts, declared_flags, is_hub_name
from yolox_distill.config.settings import TRAINING_COMMANDS, flags_of
from yolox_distill.errors import UserError
from yolox_distill.release_names import named_release, remedy_for_missing
from yolox_distill.text import without_passwords

if TYPE_CHECKING:
    from yolox_distill.exp.run_config import RunConfig

Options = TypeVar("Options")


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str | None, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)

    def parse_command(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parses a command's words. Overrides may stand before, between or after the flags."""
        following = [*argv[1:], None]
        # A bare --cache must not swallow the override that follows it.
        words = [
            "--cache=ram" if word == "--cache" and after not in ("ram", "disk", "off") else word
            for word, after in zip(argv, following, strict=False)
        ]
        self._refuse_size_in_two_words(argv)
        if "--resume" in words:
            # The run has recorded these files, and may need them no more, or know where they went.
            for action in (action for action in self._actions if action.type in (weights_file, model_name)):
                action.type = lambda text: text if is_hub_name(text) else Path(text).expanduser()
        args, unknown = self.parse_known_intermixed_args(words)
        if unknown:
            self.error(self._unrecognised(unknown[0].partition("=")[0]))
        if getattr(args, "device", None) == "gpu":  # as YOLOX's demo calls it
            args.device = "cuda"
        return args

    def _refuse_size_in_two_words(self, argv: Sequence[str]) -> None:
        sides = re.search(r"(?:^|\0)--tsize[\0=](\d+),?\0(\d+)(?:\0|$)", "\0".join(argv))
        if sides and not Path(sides[2]).exists():
            self.error(f"--tsize takes the height and the width as one word: --tsize {sides[1]},{sides[2]}")

    def _unrecognised(self, flag: str) -> str:
        """Returns the message for an unknown flag. It suggests another only for a slip of the pen or a beginning."""
        shown = (action for action in self._actions if action.help != argparse.SUPPRESS)
        known = {name[2:]: name for action in shown for name in action.option_strings if name.startswith("--")}
        typed = flag.lstrip("-")
        close = get_close_matches(typed, known, n=1, cutoff=0.75)
        close += [name for name in known if len(typed) > 2 and name.startswith(typed)]
        return f"unrecognised argument {flag}." + (f" Did you mean {known[close[0]]!r}?" if close else "")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {without_passwords(message)}\nSee {self.prog} --help.\n")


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
    """Returns an existing file, or the name of one of Megvii's releases."""
    path = Path(text).expanduser()
    if named_release(path):
        return path
    if not path.exists():
        raise argparse.ArgumentTypeError(f"there is no {path}. {remedy_for_missing(path)}")
    return existing_file(text)


def model_name(text: str) -> str | Path:
    """Returns weights as for `weights_file`, or a hub's name, which stays text."""
    return text if is_hub_name(text) else weights_file(text)


def output_folder(text: str) -> Path:
    path = Path(text).expanduser()
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise argparse.ArgumentTypeError(f"{nearest} is a file. Name a folder.")
    return path


def nested_output_file(text: str) -> Path:
    """Returns a file to write, whose folders are made if need be."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder. Name a file.")
    return output_folder(str(path.parent)) / path.name


def output_file(text: str) -> Path:
    path = nested_output_file(text)
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist. Create it first.")
    return path


def positive_int(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


PATH_CHECKS: dict[str, Callable[[str], object]] = {
    "file": existing_file,
    "weights": weights_file,
    "model": model_name,
    "nested output": nested_output_file,
    "folder": output_folder,
}


def add_options(parser: argparse.ArgumentParser, options: Any) -> None:
    """Adds the flags that the fields of the dataclass `options` declare."""
    for field in declared_flags(options):
        types, path = get_args(field.type) or (field.type,), field.metadata["path"]
        choices = [get_args(one) for one in (field.type, *types) if get_origin(one) is Literal]
        parsing: dict[str, Any] = {"default": field.default, "help": field.metadata["help"]}
        if path:
            parsing |= {"type": PATH_CHECKS[path], "metavar": "DIR" if path == "folder" else "FILE"}
        if field.type in (OneOrMore | None, Texts):
            parsing |= {"action": "append", "default": None, "help": f"{parsing['help']}; repeat for several"}
        elif choices:
            parsing["choices"] = choices[0]
        elif bool in types:
            parsing["action"] = "store_true"
        elif (int in types or float in types) and str not in types:
            parsing |= {"type": positive_int if int in types else float, "metavar": "N"}
        names = field.metadata["names"] or [f"--{field.name.replace('_', '-')}"]
        parser.add_argument(*names, dest=field.name, **parsing)


def options_from(args: argparse.Namespace, options: Callable[..., Options]) -> Options:
    given = {field.name: getattr(args, field.name) for field in declared_flags(options)}
    return options(**{name: value for name, value in given.items() if value is not None})


def add_exp_arguments(parser: argparse.ArgumentParser, example: str) -> None:
    """Adds -f, -n, overrides such as `example`, and the flags that are short for overrides."""
    choice = parser.add_mutually_exclusive_group()
    add_exp_file(choice, "the Exp file")
    choice.add_argument("-n", "--name", help="a YOLOX preset: yolox-nano, -tiny, -s, -m, -l, -x or yolov3")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help=f"Exp settings to change, as in: {example}")
    add_setting_flags(parser)


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flag of each setting that the command reads, unless it has an option of that name already."""
    for key, flag in flags_of(parser.get_default("command")).items():
        names, convert = flag.names.split(), existing_path if flag.placeholder in ("PATH", "DIR") else str
        if names[0] not in parser._option_string_actions:
            parser.add_argument(*names, dest=key, type=convert, metavar=flag.placeholder, help=flag.help)


def add_exp_file(parser: argparse._ActionsContainer, help: str) -> None:
    parser.add_argument("-f", "--exp_file", "--exp-file", type=existing_file, metavar="FILE", help=help)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the figures here, as fractions")


def check_json_output(args: argparse.Namespace) -> None:
    """Refuses a --json that cannot be written, is an input of the command, or lacks the mark of its reports."""
    if not args.json or (args.json.exists() and not args.json.is_file()):
        return
    for name, value in vars(args).items() if args.json.exists() else ():
        for path in value if isinstance(value, list) else [value]:
            if name != "json" and isinstance(path, Path) and path.exists() and path.samefile(args.json):
                raise UserError(f"--json {args.json} is an input of this command. Give it another name.")

    def is_report(file: Path) -> bool:
        return bool(json.loads(file.read_bytes())[MARK_KEY] == mark_of(args.command))

    check_output(args.json.resolve(), f"marked as a report of {args.command}", is_report, args.overwrite)


def print_report(args: argparse.Namespace, text: str, figures: Mapping[str, Any]) -> None:
    """Writes the file and prints the text, so that a failure of either does not lose the other."""
    try:
        if args.json:
            contents = f"{json.dumps({MARK_KEY: mark_of(args.command), **figures}, indent=2)}\n".encode()
            if args.json.exists() and not args.json.is_file():
                args.json.write_bytes(contents)  # a pipe or a device, such as /dev/stdout
            else:
                write_whole(args.json.resolve(), contents)
    finally:
        print(text)


def config_from(args: argparse.Namespace, *, needs_exp: bool = False, int8: bool = False) -> "RunConfig":
    """Returns the configuration of the Exp that -f or -n names, or of a plain one, under the flags and overrides."""
    from yolox_distill.commands.settling import settle
    from yolox_distill.exp import Exp, get_exp

    exp = get_exp(args.exp_file, args.name) if needs_exp or args.exp_file or args.name else Exp()
    flags, typed = flags_of(args.command), args.overrides[::2]
    for key in flags:
        if (value := getattr(args, key, None)) is not None:
            exp.override(key, value)
    if wandb := [key for key in typed if key.startswith("wandb-")]:
        raise UserError(
            f"YOLOX's {wandb[0]} is not supported: wandb reads its own variables here, such as WANDB_PROJECT and "
            "WANDB_ENTITY. The run's name is that of -expn, and checkpoints stay in the run folder."
        )
    by_flag = {key: getattr(exp, key) for key in typed if key in flags and exp.was_overridden(key)}
    exp.merge(args.overrides)
    # YOLOX's training scripts may give both, and the override wins there.
    twice = [key for key, value in by_flag.items() if value != getattr(exp, key)]
    if twice and args.command not in TRAINING_COMMANDS:
        raise UserError(f"{flags[twice[0]].names.split()[0]} and {twice[0]} set one thing. Give only one.")
    models = getattr(args, "ckpt", None) or []
    models = [Path(model) for model in (models if isinstance(models, list) else [models])]
    return settle(args.command, exp, typed, models, int8=int8)
