"""Lines of text that are coloured in a terminal, and plain in a pipe."""

import re
from collections.abc import Iterable

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from queue_doctor.text.untrusted import printable

_NARROWEST, _IN_A_PIPE, _WIDEST = 40, 80, 120
_CUT = "..."


class Terminal:
    def __init__(self, console: Console | None = None) -> None:
        self.console = console or Console(highlight=False)
        self.width = max(_NARROWEST, min(self.console.width, _WIDEST)) if self.console.is_terminal else _IN_A_PIPE

    def show(self, lines: Iterable[Text]) -> None:
        for line in lines:
            self.console.print(line, soft_wrap=True)

    def blank(self) -> None:
        self.console.print()

    def say(self, text: str, *, lead: str = "", indent: int = 0, style: str = "", lead_style: str = "") -> None:
        self.show(self.paragraph(text, lead=lead, indent=indent, style=style, lead_style=lead_style))

    def paragraph(
        self, text: str, *, lead: str = "", indent: int = 0, style: str = "", lead_style: str = "", most: int = 1000
    ) -> list[Text]:
        """Its later lines hang under the first one's text. With more than `most` of them, its end is cut off."""
        width, lines = max(20, self.width - indent - len(lead)), [""]
        for word in (piece for whole in re.findall("[^ ]+", printable(text)) for piece in chop_cells(whole, width)):
            if lines[-1] and cell_len(f"{lines[-1]} {word}") > width:
                lines.append("")
            lines[-1] += f" {word}" if lines[-1] else word
        if len(lines) > most:
            last = chop_cells(lines[most - 1], width - len(_CUT))
            words = last[0].rpartition(" ")[0] if last[1:] else ""
            lines[most - 1 :] = [(words or last[0]).rstrip(" ,.:;") + _CUT]
        margins = [(lead, lead_style), *[(" " * len(lead), "")] * (len(lines) - 1)]
        return [Text.assemble(" " * indent, margin, (line, style)) for margin, line in zip(margins, lines, strict=True)]

    @staticmethod
    def verbatim(text: str, *, indent: int = 0) -> list[Text]:
        """Never wrapped, so that it can be pasted."""
        return [Text.assemble(" " * indent, (printable(line), "cyan")) for line in text.split("\n")]
