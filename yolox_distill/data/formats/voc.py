"""Pascal VOC XML, a file for each image."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from lxml import etree
from lxml.etree import _Element as Element

from yolox_distill.data.classes import class_name
from yolox_distill.data.draft import MAX_BOXES, NO_BOX_NOTE, DraftBuilder, require_few_boxes, rotated_hull
from yolox_distill.data.formats.per_image import FileFormat
from yolox_distill.data.formats.text import over_limit, parse_angle, parse_marks, parse_number, read_bytes
from yolox_distill.errors import UserError

MAX_XML_BYTES = 64 * 2**20
MAX_XML_TAGS = 30 * MAX_BOXES  # opening and closing ones
# Not one of an East Asian encoding, whose text can pass for UTF-8 by chance.
_DECLARATION = re.compile(rb"<\?xml\s(?![^<>]*(gb|big5|euc|shift|sjis|cp9))[^<>]*>", re.IGNORECASE)


def _read_xml(path: Path) -> Element:
    """Returns the root element, with tags in lower case and without namespaces. Nothing is expanded or fetched."""
    data = read_bytes(path, at_most=MAX_XML_BYTES)
    if data.count(b"<") > MAX_XML_TAGS:
        raise over_limit(path, f"{MAX_XML_TAGS:,} tags")
    if data.decode(errors="ignore").encode() == data:  # editors save as UTF-8 and leave the old declaration
        data = _DECLARATION.sub(b"", data, count=1)
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(data, parser)
    except etree.XMLSyntaxError as error:
        problem = f"this is not valid XML ({parser.error_log[0].message.strip()})"
        raise UserError(f"{path}, line {error.lineno}: {problem}. Correct it, and save it as UTF-8.") from error
    doctype = root.getroottree().docinfo.internalDTD
    if doctype is not None and [*doctype.entities(), *root.iter(etree.Entity)]:
        raise UserError(f"{path}: XML entities are not accepted. Write their text in place.")
    for element in root.iter():
        element.tag = str(element.tag).rpartition("}")[2].lower()
    return root


def _parse(file: Path, builder: DraftBuilder) -> str | None:
    root = _read_xml(file)
    if root.tag != "annotation":
        builder.notes.add(f"XML files that start with <{root.tag!s}>, not VOC's <annotation>, skipped", file)
        return None
    sides = {tag: root.findtext(f"size/{tag}", "").strip() or "0" for tag in ("height", "width")}
    height, width = (parse_number(text, f"{file}, <{tag}>") for tag, text in sides.items())
    builder.add_image(f"the image of {file}", source=f"{file}, line", size=(height, width))
    # Direct children only: a <part> and an <attribute> have names and boxes of their own.
    objects = root.findall("object")
    require_few_boxes(len(objects), file)
    for element in objects:
        _add_object(element, file, builder)
    return root.findtext("filename", "").strip()


def _add_object(element: Element, file: Path, builder: DraftBuilder) -> None:
    where = f"{file}, line {element.sourceline}"
    children = {child.tag: child for child in element.iterchildren(reversed=True)}
    values = {tag: child.text for tag, child in children.items()}
    if not (name := class_name(values.get("name") or "")):
        raise UserError(f"{where}: this <object> has no <name>. Add its class.")
    # CVAT's way to write what VOC has no tag for.
    attributes = {item.findtext("name"): item.findtext("value") for item in element.iterfind("attributes/attribute")}
    if "bndbox" in children:
        corners = _numbers(children["bndbox"], ("xmin", "ymin", "xmax", "ymax"), file)
        degrees = parse_angle(attributes.get("rotation"))
    elif "robndbox" in children:  # roLabelImg's
        x, y, width, height, radians = _numbers(children["robndbox"], ("cx", "cy", "w", "h", "angle"), file)
        corners, degrees = [x - width / 2, y - height / 2, x + width / 2, y + height / 2], math.degrees(radians)
    else:
        builder.notes.add(NO_BOX_NOTE, where)
        return
    marks = parse_marks(values, where, attributes)
    builder.add_box(rotated_hull(corners, degrees, where, builder.notes), name, element.sourceline or 0, marks)


def _numbers(box: Element, tags: Sequence[str], file: Path) -> list[float]:
    numbers = []
    for tag in tags:
        if (child := box.find(tag)) is None:
            raise UserError(f"{file}, line {box.sourceline}: this <{box.tag!s}> has no <{tag}>. Add it.")
        numbers.append(parse_number(child.text or "", f"{file}, line {child.sourceline}"))
    return numbers


VOC = FileFormat("voc", ".xml", ("labelmap.txt", "label_list.txt"), _parse)
