import errno
import re

import pytest

from tests.test_released_interface import flags
from yolox_distill.cli.reporting import explain

FAULTS = [MemoryError(), RuntimeError("CUDA out of memory"), OSError(errno.ENOSPC, "No space left on device")]


@pytest.mark.parametrize("fault", FAULTS, ids=["memory", "gpu", "disk"])
def test_the_advice_on_a_fault_names_only_flags_that_the_command_has(fault):
    commands = flags()
    advised = {name: set(re.findall(r"(?<= )--?[a-z]+", explain(fault, name))) for name in commands}
    assert {name: words for name in commands if (words := advised[name] - set(commands[name]))} == {}
    assert "--resume" in advised["train"]
