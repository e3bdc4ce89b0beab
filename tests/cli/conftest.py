import pytest

from tests.support.processes import end_all


@pytest.fixture(autouse=True)
def no_process_outlives_its_test():
    yield
    end_all()
