"""A program written against the last release keeps working. Additions pass; removals and changes do not.

To record a release, with its source first on the path: python tests/test_released_interface.py
"""

import argparse
import contextlib
import copy
import importlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

from yolox_distill.cli import main
from yolox_distill.data.dataset import Dataset
from yolox_distill.exp import Exp, get_exp

RECORD = Path(__file__).parent / "fixtures" / "released_interface.json"
PACKAGES = ("", ".cli", ".distill", ".errors", ".exp", ".losses", ".models", ".precision", ".structures")
STARS = {inspect.Parameter.VAR_POSITIONAL: "*...", inspect.Parameter.VAR_KEYWORD: "**..."}


def arguments(function):
    """Each argument as `name` or `name=default`. A `*` stands before those that only a keyword can pass."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        default = re.sub(r"<function .*>", "<function>", default)
        keyword = "*" if parameter.kind is parameter.KEYWORD_ONLY else ""
        if parameter.name != "self":
            words.append(STARS.get(parameter.kind) or keyword + parameter.name + default)
    return words


def is_ours(value):
    return getattr(value, "__module__", "").startswith("yolox_distill")


def members(name, value):
    """The name with its arguments, or with None if it has none of ours; for a class, its members likewise."""
    if inspect.isroutine(value):
        return {name: arguments(value) if is_ours(value) else None}
    if not inspect.isclass(value):
        return {name: None}
    found = {name: arguments(value.__init__) if is_ours(value.__init__) else None}
    own = [owner for owner in value.__mro__ if is_ours(owner)]
    names = {key for owner in own for key in (*vars(owner), *inspect.get_annotations(owner))}
    for key in sorted(names - set(settings())):
        if key == "__call__" or not key.startswith("_"):
            member = getattr(value, key, None)
            found |= members(f"{name}.{key}", member if callable(member) and not inspect.isclass(member) else None)
    return found


def yolox_modules():
    """Every `yolox` module by its name, as an Exp file sees it."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "seeing_yolox.py"
        file.write_text("import yolox\nclass Exp(yolox.exp.Exp):\n    seen = yolox\n")
        pending = [("yolox", get_exp(file).seen)]
    while pending:
        name, module = pending.pop()
        yield name, module
        below = {key: value for key, value in vars(module).items() if isinstance(value, ModuleType)}
        pending += [(f"{name}.{key}", value) for key, value in below.items() if value.__name__ == f"{name}.{key}"]


def public_names():
    """Every public name with its arguments. The hooks are listed once, under `yolox_distill.Exp`."""
    packages = [(f"yolox_distill{name}", importlib.import_module(f"yolox_distill{name}")) for name in PACKAGES]
    found = members("yolox_distill.data.dataset.Dataset", Dataset)
    for package_name, package in (*packages, *yolox_modules()):
        inner = [key for key, value in vars(package).items() if value is package]
        for key in (*package.__all__, *inner):
            value, name = getattr(package, key), f"{package_name}.{key}"
            is_recipe = inspect.isclass(value) and issubclass(value, Exp) and name != "yolox_distill.Exp"
            found |= {name: None} if is_recipe else members(name, value)
    return found


def settings(exp=Exp):
    """The default of each setting."""
    declared = {key for owner in exp.__mro__ for key in inspect.get_annotations(owner) if not key.startswith("_")}
    return {key: repr(getattr(exp, key)) for key in sorted(declared) if hasattr(exp, key)}


def recipes():
    """Where each of YOLOX's recipes differs from a plain Exp."""
    plain = settings()
    return {
        name: [f"{key}={value}" for key, value in settings(type(get_exp(None, name))).items() if value != plain[key]]
        for name in (f"yolox-{size}" for size in ("nano", "tiny", "s", "m", "l", "x"))
    }


def help_text(*command):
    """What --help prints, with the flags that it usually hides."""
    add = argparse.HelpFormatter.add_argument

    def add_even_if_hidden(formatter, action):
        shown = copy.copy(action)
        shown.help = None if action.help == argparse.SUPPRESS else action.help
        add(formatter, shown)

    unhidden = mock.patch.object(argparse.HelpFormatter, "add_argument", add_even_if_hidden)
    with unhidden, contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return re.sub(r"\x1b\[[\d;]*m", "", text.getvalue())


def flags():
    """The flags of each command, and the choices that they list."""
    found = {}
    for command in ("", *re.findall(r"^    ([a-z-]+)\b", help_text(), re.M)):
        entries = " ".join(re.findall(r"^  (-.*?)(?:  |$)", help_text(*command.split()), re.M))
        found[command] = sorted(set(re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*|(?<=[{,])\w+(?=[\w,]*})", entries)))
    return found


def still_takes(released, now):
    """Whether every call that suited the arguments `released` suits those of `now`, and means the same."""

    def same(old, new):
        return old == new or old == new.partition("=")[0]

    before, after = ([word for word in words if not word.startswith("*")] for words in (released, now))
    if len(after) < len(before) or not all(map(same, before, after)):
        return False
    added = [word.lstrip("*") for word in now if word not in after[: len(before)]]
    keywords = [word.lstrip("*") for word in released if word.startswith("*")]
    return all(any(same(old, new) for new in added) for old in keywords) and all(
        "=" in word or word == "..." or word in keywords for word in added
    )


@pytest.fixture(scope="module")
def released():
    return json.loads(RECORD.read_text())


def test_every_public_name_and_hook_takes_its_released_arguments(released):
    now = public_names()
    assert sorted(released["names"].keys() - now.keys()) == []
    changed = {
        name: (words, now[name])
        for name, words in released["names"].items()
        if words is not None and not still_takes(words, now[name] or [])
    }
    assert changed == {}


def test_every_setting_keeps_its_default(released):
    assert {key: settings().get(key) for key in released["settings"]} == released["settings"]
    assert recipes() == released["recipes"]


def test_every_command_keeps_its_flags(released):
    now = flags()
    lost = {name: set(words) - set(now.get(name, ())) for name, words in released["flags"].items()}
    assert {name: words for name, words in lost.items() if words} == {}


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ("a b=1 *c=2", True),
        ("a=0 b=1 c=2 *d=3 **...", True),
        ("b=1 a *c=2", False),
        ("a b=2 *c=2", False),
        ("a b *c=2", False),
        ("a *b=1 *c=2", False),
        ("a b=1", False),
        ("a b=1 *c=2 *d", False),
    ],
)
def test_only_additions_pass_for_the_same_arguments(now, fits):
    assert still_takes(["a", "b=1", "*c=2"], now.split()) == fits


if __name__ == "__main__":
    parts = {"names": public_names(), "settings": settings(), "recipes": recipes(), "flags": flags()}
    entries = {
        name: ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(part.items()))
        for name, part in parts.items()
    }
    RECORD.write_text("{\n" + ",\n".join(f'"{name}": {{\n{text}\n}}' for name, text in entries.items()) + "\n}\n")
