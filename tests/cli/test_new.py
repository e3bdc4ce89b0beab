from importlib.resources import files

import pytest

from tests.support.processes import REPOSITORY
from yolox_distill.cli import main
from yolox_distill.exp import get_exp


def new(*words):
    with pytest.raises(SystemExit) as stop:
        main(["new", *map(str, words)])
    return stop.value.code


@pytest.mark.parametrize("role", ["student", "teacher"])
def test_the_packaged_starters_are_the_repository_s(role):
    packaged = files("yolox_distill") / "starters" / f"{role}.py.txt"
    assert packaged.read_bytes() == (REPOSITORY / "exps" / f"{role}.py").read_bytes(), "run: make starters"


@pytest.mark.parametrize(("role", "flags"), [("student", []), ("teacher", ["--teacher"])])
def test_the_new_file_has_the_starter_s_settings(role, flags, tmp_path, capsys):
    file = tmp_path / f"{role}.py"
    assert new(file, *flags) == 0
    assert vars(get_exp(file)) == vars(get_exp(REPOSITORY / "exps" / f"{role}.py"))
    assert "tools/" not in file.read_text(encoding="utf-8")
    assert f"yolox-distill train -f {file}" in capsys.readouterr().out


def test_the_data_is_named_whatever_its_path(tmp_path, monkeypatch):
    data = tmp_path / '細胞 it\'s "x" \\1'
    data.mkdir()
    monkeypatch.chdir(tmp_path)
    assert new("mine.py", "--data", data.name) == 0
    exp = get_exp("mine.py")
    assert (exp.data_dir, exp.use_sample_data) == (str(data), False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mine.py", "was left as it is"),
        ("mine", "Name it mine.py"),
        ("nowhere/mine.py", "does not exist"),
        ("other.py --data nowhere", "there is no nowhere"),
    ],
)
def test_a_mistake_writes_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("my work")
    assert new(*words.split()) in (1, 2)
    assert message in capsys.readouterr().err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"mine.py": "my work"}


def test_only_an_unedited_starter_is_replaced_without_overwrite(tmp_path):
    file = tmp_path / "mine.py"
    assert [new(file), new(file), new(file, "--teacher"), new(file, "--teacher", "--overwrite")] == [0, 0, 1, 0]
