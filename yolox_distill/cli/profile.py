"""The command that measures what networks cost."""

import argparse
from pathlib import Path

from yolox_distill.assembly.options import ProfileOptions
from yolox_distill.cli import arguments
from yolox_distill.errors import UserError
from yolox_distill.release_names import named_release

_FAMILIES = ("yolox-nano", "yolox-s")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    help = "Exp files, recipes such as yolox-s, checkpoints or ONNX files; then settings, as in: num_classes 3"
    add("overrides", nargs="*", metavar="MODEL", help=help)
    arguments.add_exp_file(parser, "an Exp; it builds -c")
    add("-n", "--name", dest="names", action="append", default=[], metavar="NAME", help="a recipe")
    add("-c", "--ckpt", type=arguments.weights_file, action="append", default=[], metavar="FILE", help="a checkpoint")
    arguments.add_setting_flags(parser, test_size="the input size, N or H,W (default: each model's own)")
    arguments.add_options(parser, ProfileOptions)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    options, words = arguments.options_from(args, ProfileOptions), args.overrides
    # A setting's name is an identifier, and of the models only one recipe's name is.
    count = next((at for at, word in enumerate(words) if word.isidentifier() and not _is_name(word)), len(words))
    names = [*args.names, *(word for word in words[:count] if _is_name(word))]
    files = [Path(word).expanduser() for word in words[:count] if not _is_name(word)]
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(f"There is no file {missing[0]}. Name an Exp file, a checkpoint, an ONNX file or a recipe.")
    args.overrides, args.files = words[count:], files
    arguments.check_json_output(args)
    from yolox_distill.commands.profile import Subject, profile

    def subject(title: object, file: Path | None = None, **exp: object) -> Subject:
        chosen = argparse.Namespace(**vars(args) | {"exp_file": None, "name": None} | exp)
        return Subject(str(title), arguments.exp_from(chosen, required=False), file)

    files = [*files, args.exp_file] if args.exp_file and not args.ckpt else files
    if not (names or files or args.ckpt):
        if not options.budget:
            raise UserError("Name what to profile, as in: yolox-distill profile yolox-nano exps/student.py model.onnx")
        names = list(_FAMILIES)
    subjects = [subject(name, name=name) for name in names]
    subjects += [subject(file, exp_file=file) if file.suffix == ".py" else subject(file, file) for file in files]
    subjects += [subject(file, file, exp_file=args.exp_file) for file in args.ckpt]
    result = profile(subjects, options)
    arguments.print_report(args, f"\n{result.report()}", result.as_json())


def _is_name(word: str) -> bool:
    return word == "yolov3" or bool(named_release(word))
