"""Puts together what was read of several batches of queues."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import fields, replace
from itertools import chain
from typing import Any

from queue_doctor.model.snapshot import Section, Sections, Unavailable

Gaps = dict[str, dict[type[Section], Unavailable]]


def merged(reads: Sequence[tuple[Sequence[str], Sections]]) -> tuple[dict[type[Section], Section | Unavailable], Gaps]:
    """From each batch's queues and sections: the whole sections, and by queue those that lack it."""
    sections: dict[type[Section], Section | Unavailable] = {}
    gaps: Gaps = {}
    for kind in dict.fromkeys(kind for _, read in reads for kind in read):
        each = [(queues, read[kind]) for queues, read in reads if kind in read]
        found = [section for _, section in each if isinstance(section, Section)]
        missing = [(queues, gap) for queues, gap in each if isinstance(gap, Unavailable)]
        if not found:
            sections[kind] = max((gap for _, gap in missing), key=lambda gap: gap.is_failure)
            continue
        sections[kind] = _joined(found)
        for queues, gap in missing:
            for queue in queues:
                gaps.setdefault(queue, {})[kind] = gap
    return sections, gaps


def _joined(sections: Sequence[Any]) -> Section:
    values = {each.name: _together([getattr(part, each.name) for part in sections]) for each in fields(sections[0])}
    whole: Section = replace(sections[0], **values)
    return whole


def _together(values: Sequence[Any]) -> object:
    """A section's field is by queue, or a list of things in queues, or else a flag or the latest time of something."""
    if isinstance(values[0], Mapping):
        return {key: value for each in values for key, value in each.items()}
    if isinstance(values[0], Set):
        return {*chain(*values)}
    if isinstance(values[0], Sequence):
        return [*chain(*values)]
    return max((value for value in values if value is not None), default=None)
