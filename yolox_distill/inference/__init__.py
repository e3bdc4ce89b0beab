"""From a network's predictions to detections and pictures."""
