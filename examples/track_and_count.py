"""Tracking objects through a video or a stream, and counting those that cross a line down its middle.

pip install "supervision>=0.30,<0.31"
python examples/track_and_count.py student.onnx street.mp4

Later versions of supervision also need `pip install --no-deps trackers`. With its dependencies, that package would
install a second OpenCV over ours.
"""

import sys
from collections import Counter

import supervision as sv

import yolox_distill as yd


def count_crossings(detector: yd.Detector, source: str) -> Counter[tuple[str, str]]:
    """Returns the crossings by class and direction. Ctrl-C ends a live source."""
    if hasattr(sv, "ByteTrack"):
        track = sv.ByteTrack().update_with_detections
    else:
        from trackers import ByteTrackTracker

        # By default it follows only objects that score 0.7, which a small detector seldom does.
        track = ByteTrackTracker(track_activation_threshold=0.35, high_conf_det_threshold=0.35).update
    counts: Counter[tuple[str, str]] = Counter()
    try:
        for frame, found in detector.stream(source):
            if frame.index == 0:
                height, width = frame.image.shape[:2]
                line = sv.LineZone(sv.Point(width / 2, 0), sv.Point(width / 2, height), [sv.Position.CENTER])
            tracked = track(found.to_supervision())
            tracked = tracked[tracked.tracker_id >= 0]  # A track that is not yet confirmed has no number.
            for direction, crossed in zip(("right", "left"), line.trigger(tracked), strict=True):
                counts.update((detector.classes[label], direction) for label in tracked.class_id[crossed])
    except KeyboardInterrupt:
        pass
    return counts


if __name__ == "__main__":
    model, source = sys.argv[1:]
    for (name, direction), count in sorted(count_crossings(yd.Detector.load(model), source).items()):
        print(f"{name}: {count} to the {direction}")
