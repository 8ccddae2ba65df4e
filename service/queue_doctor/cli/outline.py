"""Numbers a report's findings so that each symptom stands under its cause: 1, 1.1, 1.1.1, 2."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from queue_doctor.model.report import Finding


@dataclass(frozen=True)
class Entry:
    finding: Finding
    path: tuple[int, ...]

    @property
    def depth(self) -> int:
        return len(self.path) - 1

    @property
    def number(self) -> str:
        return _dotted(self.path) if self.depth else f"{self.path[0]}."

    @property
    def title(self) -> str:
        finding = self.finding
        parts = [
            f"{finding.rule} in {finding.source}",
            self.role,
            "" if finding.ongoing else "ended",
            "silenced" if finding.silenced else "",
        ]
        return ", ".join(filter(None, parts))

    @property
    def role(self) -> str:
        if self.depth:
            return f"a symptom of {_dotted(self.path[:-1])}"
        if self.finding.caused_by:
            return f"a symptom of {self.finding.caused_by[0]}, which is not shown here"
        return "root cause" if self.finding.story else ""


def outline(findings: Sequence[Finding]) -> Iterator[Entry]:
    """A report lists each cause before its symptoms, unless asking for one rule has left the cause out."""
    paths: dict[str, tuple[int, ...]] = {}
    children: Counter[tuple[int, ...]] = Counter()
    for finding in findings:
        parent = next((paths[cause] for cause in finding.caused_by if cause in paths), ())
        children[parent] += 1
        paths[finding.id] = (*parent, children[parent])
        yield Entry(finding, paths[finding.id])


def _dotted(path: tuple[int, ...]) -> str:
    return ".".join(map(str, path))
