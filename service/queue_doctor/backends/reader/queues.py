"""Which queues and workers there are, and the queue library's own chores."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question
from queue_doctor.db.sql import Row, optional_time
from queue_doctor.model.maintenance import Maintenance, Sweep
from queue_doctor.model.queues import Queue, Queues
from queue_doctor.model.snapshot import Section, Sections
from queue_doctor.model.workers import Worker, Workers

_MOST_WORKERS = 2000


@dataclass(frozen=True)
class QueueRows(Section):
    """The rows of `System.queues` as they came, with the columns that `Queue` has no field for."""

    title = "registered queues"
    by_name: Mapping[str, Row]


def _with_times(row: Row, kind: "type[Queue | Sweep | Worker]") -> Row:
    known = {each.name: row[each.name] for each in fields(kind) if each.name in row}
    return known | {name: optional_time(value) for name, value in known.items() if name.endswith(("_at", "_since"))}


def _parse(question: Question, answers: Answers) -> Sections:
    rows, prefix = {row["name"]: row for row in answers["queues"]}, question.system.internal_prefix
    queues = {
        name: Queue(**_with_times(row, Queue), is_internal=bool(prefix and name.startswith(prefix)))
        for name, row in sorted(rows.items())
    }
    records_supervision = any("records_supervision" in row for row in rows.values())
    return {Queues: Queues(queues, records_supervision), QueueRows: QueueRows(rows)}


QUEUES = Fact(
    "the queues",
    [Queues, QueueRows],
    lambda question: Ask({"queues": question.system.queues or ""}),
    _parse,
    needs=lambda system: system.queues,
)
SWEEPS = Fact(
    "the library's maintenance",
    [Maintenance],
    lambda question: Ask({"sweeps": question.system.sweeps or ""}),
    lambda _question, answers: {
        Maintenance: Maintenance([Sweep(**_with_times(row, Sweep)) for row in answers["sweeps"]])
    },
    needs=lambda system: system.sweeps,
)
WORKERS = Fact(
    "the workers",
    [Workers],
    lambda question: Ask(
        {
            "workers": f"SELECT * FROM ({question.system.workers}) AS worker "
            f"ORDER BY last_seen_at DESC LIMIT {_MOST_WORKERS}"
        }
    ),
    lambda _question, answers: {Workers: Workers([Worker(**_with_times(row, Worker)) for row in answers["workers"]])},
    needs=lambda system: system.workers,
)
