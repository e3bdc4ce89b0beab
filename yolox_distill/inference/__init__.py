"""From a network's predictions to detections and pictures. These defaults need no torch, so `--help` can show them."""

CONFIDENCE = 0.3
NMS_IOU = 0.45
BATCH_SIZE = 8
RECONNECT_SECONDS = 120.0  # time for a network camera to restart
