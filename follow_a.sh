#!/bin/sh
# Points every import, and every dotted name in a string, at the module that now holds it. Run it from the root.
set -e
python - <<'PYTHON'
import ast
import re
import subprocess
from pathlib import Path

# Under "": where the rest of a module has gone.
MOVES = {
    "user_code": {"": "errors"},
    "compat.boxes": {"": "compat.utils"},
    "compat.helpers": {"": "compat.utils"},
    "compat.transforms": {"": "compat.loaders"},
    "compat.user_data": {"OwnLoader": "compat.loaders"},
    "data.backgrounds": {"": "data.repair", "ORPHAN_NOTE": "data.draft"},
    "data.splits": {"": "data.draft"},
    "data.limits": {
        **dict.fromkeys(["MAX_PIXELS", "too_many_lost"], "data.images"),
        **dict.fromkeys(["MAX_POINTS", "MAX_LINES", "MAX_TEXT_BYTES"], "data.formats.text"),
        **dict.fromkeys(["MAX_XML_BYTES", "MAX_XML_TAGS"], "data.formats.voc"),
        **dict.fromkeys(["MAX_YAML_BYTES", "MAX_YAML_MARKS"], "data.formats.yolo_layout"),
        "MAX_BOXES": "data.draft",
        "MAX_CLASSES": "data.classes",
        "MAX_ZIP_RATIO": "data.formats.archive",
    },
    "data.user_cache": {"": "data.splitting.signatures", "cache_folder": "atomic"},
    "data.formats.records": {"": "data.dataset"},
    "data.formats.keypoints": {"": "data.formats.yolo"},
    "data.formats.yolo_yaml": {"": "data.formats.yolo_layout"},
    "data.formats.finder": {"": "data.formats.pairing", "Tree": "data.formats.tree"},
    "data.formats.coco_layout": {
        "": "data.formats.coco",
        **dict.fromkeys(["export_of", "image_folders", "split_of_file"], "data.formats.tree"),
    },
    "data.formats.lists": {
        "": "data.formats.class_files",
        **dict.fromkeys(["EVERYTHING", "IMAGE_NAME", "split_lists"], "data.formats.tree"),
        "is_description": "data.formats.yolo_layout",
        "note_unused": "data.formats.recognition",
    },
    "data.loading.faults": {"": "data.loading.batches"},
    "data.loading.machine": {"": "distributed"},
    "data.splitting.neighbours": {"": "data.splitting.copies"},
}
MOVES = {f"yolox_distill.{old}": {k: f"yolox_distill.{v}" for k, v in new.items()} for old, new in MOVES.items()}


def home(module, name):
    moves = MOVES.get(module, {})
    return moves.get(name, moves.get("", module))


changed = []
for file in Path().rglob("*.py"):
    if any(part.startswith(".") or part in ("fixtures", "build") for part in file.parts):
        continue
    text = before = file.read_text()
    lines, own = text.split("\n"), ".".join(file.with_suffix("").parts)
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: -node.lineno):
        homes = [(home(node.module, alias.name), ast.unparse(alias)) for alias in node.names]
        if any(module != node.module or module == own for module, _ in homes):
            new = [f"{' ' * node.col_offset}from {module} import {name}" for module, name in homes if module != own]
            lines[node.lineno - 1 : node.end_lineno] = new
    text = "\n".join(lines)
    for old in MOVES:
        text = re.sub(rf'(?<="){re.escape(old)}\.(\w+)', lambda m: f"{home(old, m[1])}.{m[1]}", text)
    text = text.replace("from yolox_distill.compat import boxes\n", "from yolox_distill.compat import utils as boxes\n")
    if text != before:
        file.write_text(text)
        changed.append(str(file))
if changed:
    subprocess.run(["ruff", "check", "-q", "--select", "I", "--fix", *changed], check=True)
PYTHON
sed -i 's/"atomic | user_code | signals"/"atomic | signals"/; s/ | user_code\b//; s/\buser_code | //' pyproject.toml
# An Augmenter's `recipe` is now its `settings`.
grep -rlE --include='*.py' --exclude-dir=.venv 'augmenter\.recipe\b' . | while read -r file; do
    sed -i -E 's/augmenter\.recipe\b/augmenter.settings/g' "$file"
    ruff format -q "$file"
done
