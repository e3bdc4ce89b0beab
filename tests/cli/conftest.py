import pytest

from tests.support.processes import REPOSITORY, end_all


@pytest.fixture(autouse=True)
def no_process_outlives_its_test():
    yield
    end_all()


@pytest.fixture
def arguments(tiny_overrides, light_teacher):
    """For a `Run` that distils one light network into another."""
    teacher = ["--teacher", light_teacher["teacher"], "--teacher-exp", light_teacher["teacher_exp"]]
    return ["-f", REPOSITORY / "tests/cli/faulty_light_exp.py", *teacher, *tiny_overrides]
