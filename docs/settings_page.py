"""Writes the tables of settings.md from the settings' declarations, and leaves its prose as it is."""

import re
from pathlib import Path

from yolox_distill.config.settings import SETTINGS, Settings

PAGE = Path(__file__).with_name("settings.md")
_HEAD = "| Setting | Default | Meaning |\n|---|---|---|\n"


def _row(key: str) -> str:
    setting = SETTINGS[key]
    default = repr(setting.default).replace("'", '"')
    flag = f" (`{setting.flag.names.split()[0]}`)" if setting.flag else ""
    return f"| `{key}`{flag} | `{default}` | {setting.meaning} |\n"


def with_current_tables(page: str) -> str:
    """Returns the page with one table for each group of settings, in the groups' order."""
    tables = (_HEAD + "".join(_row(key) for key in SETTINGS if key in vars(group)) for group in Settings.__bases__)
    return re.sub(rf"{re.escape(_HEAD)}(\|.*\n)*", lambda _: next(tables), page)


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
