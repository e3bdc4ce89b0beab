import ast
import subprocess
import sys

import pytest

import yolox_distill
from tests.support.processes import REPOSITORY

PACKAGE = REPOSITORY / "yolox_distill"


def library_imports():
    """What our modules import at their tops. Those libraries' own doings are not ours to mend."""
    for file in PACKAGE.rglob("*.py"):
        for node in ast.parse(file.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.Import | ast.ImportFrom) and "yolox_distill" not in (line := ast.unparse(node)):
                yield line


@pytest.mark.slow
def test_importing_changes_no_global_state():
    script = f"""
import importlib, pkgutil, sys
import yolox_distill
assert not {{"torch", "numpy", "cv2", "loguru"}} & set(sys.modules)

for line in {sorted(set(library_imports()))}:
    exec(line, {{}})
from tests.api.global_state import changes_since, snapshot
before, finders = snapshot(), list(sys.meta_path)
assert not before["matplotlib"][1], "pyplot chooses a backend"
for module in pkgutil.walk_packages(yolox_distill.__path__, "yolox_distill."):
    if module.name != "yolox_distill.__main__":
        importlib.import_module(module.name)
        assert not changes_since(before), (module.name, changes_since(before))
assert "yolox_distill.api" in sys.modules
# The one addition, which answers only for the modules that get_exp names.
(finder,) = (finder for finder in sys.meta_path if finder not in finders)
assert finder.find_spec("yolox", None) is finder.find_spec("json", None) is None
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_type_checkers_see_the_names_that_programs_get():
    source = ast.parse((PACKAGE / "__init__.py").read_text(encoding="utf-8"))
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom) and "yolox" in node.module]
    declared = {
        name.name: getattr(__import__(node.module, fromlist=["*"]), name.name)
        for node in imports
        for name in node.names
    }
    assert declared == {name: getattr(yolox_distill, name) for name in yolox_distill.__all__}
    assert set(declared) <= set(dir(yolox_distill))
    with pytest.raises(AttributeError, match="trian"):
        _ = yolox_distill.trian
