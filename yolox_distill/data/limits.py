"""The bounds past which a dataset is refused: before it can exhaust memory or time, or when much of it is lost."""

MAX_PIXELS = 150_000_000  # in one image
MAX_BOXES = 100_000  # in one image
MAX_CLASSES = 100_000
MAX_POINTS = 100_000  # in one polygon
MAX_LINES = 1_000_000  # in a label or class file, blank ones included
MAX_XML_BYTES = 64 * 2**20
MAX_XML_TAGS = 30 * MAX_BOXES  # opening and closing ones
MAX_TEXT_BYTES = 16 * 2**20  # a label or class file
MAX_YAML_BYTES = 4 * 2**20
MAX_YAML_MARKS = 3 * MAX_CLASSES  # line ends, commas and the like, since the parser is slow for each entry
MAX_ZIP_RATIO = 200  # unpacked bytes per packed byte, for archives that unpack to over a gigabyte

_FEW_LOST, _LOST_SHARE = 5, 0.1


def too_many_lost(lost: int, total: int) -> bool:
    """Whether skipping so many images or objects would leave another dataset than the user believes to have."""
    return 2 * lost > total or lost > max(_FEW_LOST, _LOST_SHARE * total)
