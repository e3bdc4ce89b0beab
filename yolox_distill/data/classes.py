"""Class names: their one spelling, how they are matched, and COCO's 80 (Lin et al. 2014) in their trained order."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

MAX_CLASSES = 100_000
COCO_CLASSES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow", "elephant",
    "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard",
    "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange", "broccoli",
    "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant", "bed", "dining table", "toilet",
    "tv", "laptop", "mouse", "remote", "keyboard", "cell phone", "microwave", "oven", "toaster", "sink", "refrigerator",
    "book", "clock", "vase", "scissors", "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip
# Pascal VOC's and Darknet's words for COCO's classes.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv", "people": "person"}
# Shorter words that differ by a letter are mostly other words: car and cart, horse and house.
_SHORTEST_TYPO, _SHORTEST_WITH_OTHER_LETTER = 4, 6


def class_name(text: object) -> str:
    """Returns a class name in its one spelling: with single spaces, composed accents and no invisible characters."""
    return " ".join(unicodedata.normalize("NFC", str(text)).replace("\u200b", "").replace("\0", "").split())


def distinct_names(names: Iterable[object]) -> tuple[str, ...]:
    """Returns the names in order, where all but the last of a repeated one gain their position.

    Roboflow's unused category 0 often has the name of a real class, and has to keep its place.
    """
    cleaned = [class_name(name) for name in names]
    last = {name: position for position, name in enumerate(cleaned)}
    return tuple(name if last[name] == at else f"{name} ({at})" for at, name in enumerate(cleaned))


def merged_names(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Returns the first list, then the names that only later ones have."""
    return tuple(dict.fromkeys(name for names in lists for name in names))


def alphabetical(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names), key=lambda name: (name.casefold(), name)))


def lookalikes(names: Sequence[str]) -> list[str]:
    """Returns the names that differ from another only in letter case."""
    counts = Counter(name.casefold() for name in names)
    return [name for name in names if counts[name.casefold()] > 1]


def near_misses(names: Sequence[str]) -> list[str]:
    """Returns the names that differ from another only in punctuation, spaces or full-width letters."""
    spellings = defaultdict(list)
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold()
        spellings["".join(letter for letter in plain if unicodedata.category(letter)[0] not in "PZ")].append(name)
    return [name for key, same in spellings.items() if key and len(set(map(str.casefold, same))) > 1 for name in same]


def is_respelling(name: str, other: str) -> bool:
    """Returns whether two names look like one: in other punctuation or accents, as a plural, or with one typo."""
    words = [_plain_words(name), _plain_words(other)]
    short, long = sorted((_SYNONYMS.get("".join(some), "".join(some)) for some in words), key=len)
    if not short:
        return False
    if short == long:
        return True
    # Numbers and lone letters tell classes apart, as in grade 1 and grade 2.
    marks = [[word for word in some if word.isdigit() or len(word) == 1] for some in words]
    if marks[0] != marks[1]:
        return False
    return long in (f"{short}s", f"{short}es", f"{short.removesuffix('y')}ies") or _is_typo(short, long)


def _plain_words(name: str) -> list[str]:
    letters = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return re.findall(r"\d+|[^\W\d_]+", letters.casefold())


def _is_typo(short: str, long: str) -> bool:
    """Returns whether one letter is added, exchanged with the next or replaced, after the first."""
    at = next((at for at, letter in enumerate(short) if letter != long[at]), len(short))
    if not at or len(short) < _SHORTEST_TYPO:
        return False
    if short[at:] in (long[at + 1 :], long[at : at + 2][::-1] + long[at + 2 :]):
        return True
    return len(short) == len(long) >= _SHORTEST_WITH_OTHER_LETTER and short[at + 1 :] == long[at + 1 :]


def match_names(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Returns each name's index in `classes`, or -1. Letter case is ignored where that leaves one candidate."""
    exact = {name: index for index, name in enumerate(classes)}
    unclear = set(lookalikes(classes))
    folded = {name.casefold(): index for name, index in exact.items() if name not in unclear}
    return [exact.get(name, folded.get(name.casefold(), -1)) for name in names]


def labels_of(names: Sequence[str | None], classes: Sequence[str]) -> list[int]:
    """Returns the index in `classes` of each of a network's names, or -1. Names may repeat, or be None."""
    distinct = list(dict.fromkeys(class_name(name) for name in names if name is not None))
    label_of = {distinct[row]: label for label, row in enumerate(match_names(classes, distinct)) if row >= 0}
    return [-1 if name is None else label_of.get(class_name(name), -1) for name in names]
