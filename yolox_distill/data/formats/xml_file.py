"""XML as a small tree that remembers line numbers, which ElementTree does not."""

from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat

from yolox_distill.data.formats.text import read_text
from yolox_distill.data.limits import MAX_NESTING
from yolox_distill.errors import UserError


@dataclass(slots=True)
class Element:
    tag: str  # in lower case, without a namespace prefix
    line: int
    pieces: list[str] = field(default_factory=list)
    children: list["Element"] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces).strip()

    def child(self, tag: str) -> "Element | None":
        return next((child for child in self.children if child.tag == tag), None)

    def text_of(self, tag: str) -> str:
        child = self.child(tag)
        return child.text if child else ""


def read_xml(path: Path) -> Element:
    """The root element. Entities are refused, so nothing is expanded or fetched."""
    text = read_text(path)
    body = text.lstrip()
    skipped = text.count("\n", 0, len(text) - len(body))
    parser = expat.ParserCreate()
    open_elements = [Element("", 0)]

    def start(tag: str, _attributes: object) -> None:
        element = Element(tag.rpartition(":")[2].lower(), parser.CurrentLineNumber + skipped)
        if len(open_elements) > MAX_NESTING:
            raise UserError(f"{path}, line {element.line}: elements nest over {MAX_NESTING} deep. Is it VOC XML?")
        open_elements[-1].children.append(element)
        open_elements.append(element)

    def refuse_entity(*_declaration: object) -> None:
        line = parser.CurrentLineNumber + skipped
        raise UserError(f"{path}, line {line}: XML entities are not accepted. Write their text in place.")

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _tag: open_elements.pop()
    parser.CharacterDataHandler = lambda piece: open_elements[-1].pieces.append(piece)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(body, True)
    except expat.ExpatError as error:
        where, problem = f"{path}, line {error.lineno + skipped}", expat.ErrorString(error.code)
        raise UserError(f"{where}: this is not valid XML ({problem}). Correct it, or export it again.") from error
    return open_elements[0].children[0]
