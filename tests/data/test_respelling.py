import pytest

from yolox_distill.data.classes import COCO_CLASSES, is_respelling

SAME = "shark/Sharks jellyfish/jelly-fish hard_hat/hardhat señal/senal box/boxes puppy/puppies penguin/pengiun"
SAME += " shark/sharck platelets/platelats aeroplane/airplane class1/class_1"
OTHERS = "car/cart horse/house helmet/no_helmet ripe/unripe grade_1/grade_2 player_a/player_b monkey/donkey 1/10 +/-"


@pytest.mark.parametrize(("pairs", "expected"), [(SAME, True), (OTHERS, False)])
def test_respellings_are_told_from_other_words(pairs, expected):
    for first, second in (pair.split("/") for pair in pairs.split()):
        assert is_respelling(first, second) == is_respelling(second, first) == expected, first


def test_no_two_classes_of_coco_look_alike():
    assert [(a, b) for a in COCO_CLASSES for b in COCO_CLASSES if a < b and is_respelling(a, b)] == []
