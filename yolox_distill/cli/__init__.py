"""The command line. It imports torch only once the arguments are known to be sound."""

from yolox_distill.cli.entry import main

__all__ = ["main"]
