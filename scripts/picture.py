"""Draws the README's picture: the first screen of `queue-doctor demo --json | python scripts/picture.py`."""

import sys
from html import escape
from pathlib import Path

from rich.console import Console
from rich.style import Style
from rich.terminal_theme import MONOKAI
from rich.text import Text

from queue_doctor.cli.overview import overview
from queue_doctor.cli.terminal import Terminal
from queue_doctor.model.report import Report

PICTURE = Path(__file__).resolve().parent.parent / "docs/report.svg"
_COLUMNS, _CHARACTER_WIDTH, _LINE_HEIGHT, _MARGIN = 80, 8.4, 19, 16


def _weight(style: Style | None) -> str:
    if style and style.bold:
        return ' font-weight="bold"'
    return ' opacity=".6"' if style and style.dim else ""


def _svg(lines: list[Text], console: Console) -> str:
    rows = []
    for number, line in enumerate(lines, 1):
        spans = []
        for segment in line.render(console):
            style = segment.style
            colour = style.color.get_truecolor(MONOKAI).hex if style and style.color else "#e6e6e6"
            spans.append(f'<tspan fill="{colour}"{_weight(style)}>{escape(segment.text)}</tspan>')
        rows.append(f'<text x="{_MARGIN}" y="{_MARGIN + number * _LINE_HEIGHT - 5}">{"".join(spans)}</text>')
    width, height = _COLUMNS * _CHARACTER_WIDTH + 2 * _MARGIN, len(lines) * _LINE_HEIGHT + 2 * _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height}" width="{width:.0f}" '
            'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="13.9" xml:space="preserve">',
            "<style>text { white-space: pre }</style>",
            '<rect width="100%" height="100%" rx="8" fill="#1b1d21"/>',
            *rows,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    console = Console(force_terminal=True, width=_COLUMNS)
    PICTURE.write_text(_svg(overview(Report.model_validate_json(sys.stdin.read()), Terminal(console)), console))
