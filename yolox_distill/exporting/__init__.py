"""Writing a network as a file to deploy, and verifying that file. `--help` shows these limits, without torch."""

NEWEST_OPSET = 18  # the oldest that torch's exporter writes itself
OLDEST_OPSET = 11
OLDEST_INT8_OPSET = 13  # the first with a scale for each filter
