"""What detecting assumes unless told otherwise. Free of torch, so that `--help` can show it."""

CONFIDENCE = 0.3
NMS_IOU = 0.45
BATCH_SIZE = 8
