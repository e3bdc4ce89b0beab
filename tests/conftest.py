import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def assets():
    """The folder of real data, weights and reference values, which the repository does not hold."""
    folder = os.environ.get("YOLOX_DISTILL_ASSETS")
    if not folder:
        pytest.skip("set YOLOX_DISTILL_ASSETS to the folder with data/, weights/ and reference/")
    return Path(folder).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
