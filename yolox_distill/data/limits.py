"""Bounds far above real use, past which a dataset is refused before it can exhaust memory or time."""

MAX_PIXELS = 150_000_000  # in one image
MAX_BOXES = 100_000  # in one image
MAX_CLASSES = 100_000
MAX_SMALL_FILE_BYTES = 64 * 2**20  # an XML, YAML, label or class file
MAX_ZIP_RATIO = 200  # unpacked bytes per packed byte, for archives that unpack to over a gigabyte
