"""The command line keeps freed memory in the process."""

import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource
from yolox_distill.cli import main

def pages_faulted_in():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**20 for _ in range(20)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

try:
    main(["train", "--no-such-flag"])
except SystemExit:
    print(*(pages_faulted_in() for _ in range(3)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left as they are")
@pytest.mark.parametrize(("variables", "is_kept"), [({}, True), ({"MALLOC_TRIM_THRESHOLD_": "0"}, False)])
def test_freed_memory_is_not_faulted_in_again_unless_the_user_tuned_the_allocator(variables, is_kept):
    untuned = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=untuned | variables, capture_output=True, check=True)
    first, _, last = map(int, done.stdout.split())
    assert (last < first / 10) == is_kept
