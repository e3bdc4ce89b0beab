"""The same faults, around a network that is quick to build and to save."""

from tests.cli import faulty_exp
from tests.support import light


class Exp(faulty_exp.Exp, light.Exp):
    pass
