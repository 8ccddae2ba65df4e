"""A block of the config file as text, with a comment on each line and the questions that are still open."""

import re
from dataclasses import dataclass, field

from queue_doctor.text.untrusted import printable

_WIDEST_ALIGNED = 44


@dataclass
class Block:
    heading: str
    lines: list[tuple[str, str]] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)

    def put(self, key: str, value: object, why: str = "") -> None:
        self.lines.append((f"{key} = {_toml(value)}", why))

    def ask(self, question: str) -> None:
        self.questions.append(printable(question))

    def __str__(self) -> str:
        width = min(_WIDEST_ALIGNED, max(len(line) for line, _ in self.lines))
        lines = [f"{line.ljust(width)}  # {why}" if why else line for line, why in self.lines]
        # The empty line keeps it apart from a file that it is appended to, even one whose last line has no end.
        return "\n".join(
            ["", f"# {self.heading}", "[[tables]]", *lines, *(f"# TO DO: {each}" for each in self.questions)]
        )


def _toml(value: object) -> str:
    if isinstance(value, dict):
        keys = {key: key if re.fullmatch("[A-Za-z0-9_-]+", key) else _toml(key) for key in value}
        return "{ " + ", ".join(f"{keys[key]} = {_toml(each)}" for key, each in value.items()) + " }" if value else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str):
        # In ASCII, so that it reads the same whatever encoding a shell writes it in.
        escaped = (
            "\\" + char if char in '"\\' else char if " " <= char <= "~" else f"\\U{ord(char):08X}" for char in value
        )
        return f'"{"".join(escaped)}"'
    return str(value).lower()
