"""The bounds past which a dataset is refused: before it can exhaust memory or time, or when much of it is lost."""

MAX_PIXELS = 150_000_000  # in one image
MAX_BOXES = 100_000  # in one image
MAX_CLASSES = 100_000
MAX_SMALL_FILE_BYTES = 64 * 2**20  # an XML, YAML, label or class file
MAX_ZIP_RATIO = 200  # unpacked bytes per packed byte, for archives that unpack to over a gigabyte

_FEW_LOST, _LOST_SHARE = 5, 0.1


def too_many_lost(lost: int, total: int) -> bool:
    """Whether skipping so many images or objects would leave another dataset than the user believes to have."""
    return 2 * lost > total or lost > max(_FEW_LOST, _LOST_SHARE * total)
