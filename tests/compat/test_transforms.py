import colorsys

import numpy as np

from yolox_distill.compat.loaders import TrainTransform


def test_a_called_train_transform_shifts_colours_within_yolox_limits():
    image = np.full((32, 32, 3), (60, 120, 180), np.uint8)  # hue 15, saturation 170 and value 180 in OpenCV's units
    transform = TrainTransform(flip_prob=0)
    np.random.seed(0)
    pixels = [transform(image, np.array([[4, 4, 20, 20, 0]]), (32, 32))[0][::-1, 0, 0] / 255 for _ in range(40)]
    shifts = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in pixels]) * (180, 255, 255) - (15, 170, 180)
    largest = np.abs(shifts).max(axis=0)
    assert (largest > (2, 15, 15)).all() and (largest < (6, 32, 32)).all()
