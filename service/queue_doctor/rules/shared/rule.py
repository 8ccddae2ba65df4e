import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from queue_doctor.model.effects import Effect
from queue_doctor.model.server import SERVER_SECTIONS
from queue_doctor.model.snapshot import Section, Snapshot, Unavailable
from queue_doctor.model.thresholds import Tuning
from queue_doctor.model.verdict import BlindSpot, Problem

Check = Callable[[Snapshot, Tuning], Iterator[Problem | BlindSpot]]


@dataclass(frozen=True)
class Rule:
    name: str
    check: Check
    needs: Sequence[type[Section]]
    """Without any one of these the rule is listed as unchecked."""
    uses: Sequence[type[Section]]
    """The sections that strengthen the rule where they are present, and that it can do without."""
    causes: Collection[Effect]
    explained_by: Sequence[Effect]
    """The effects of other faults that can bring this one about, the most direct first."""
    tolerated_lag_seconds: float
    """On a standby further behind than this, old data would pass for a fault or for health."""
    yields_to: Collection[str] = ()
    """The rules that know why the same sign is off. Where one of them warns of a queue, this one says nothing."""

    @property
    def page(self) -> str:
        return f"# {self.name}\n\n{inspect.getdoc(self.check)}\n"

    @property
    def headline(self) -> str:
        return (inspect.getdoc(self.check) or "").partition("\n")[0]

    def is_served_by(self, sections: Collection[type[Section]]) -> bool:
        return all(kind in (*sections, *SERVER_SECTIONS) for kind in self.needs)

    def obstacle(self, snapshot: Snapshot) -> Unavailable | None:
        gap = next(filter(None, map(snapshot.gap, self.needs)), None)
        return gap or (snapshot.lag_gap() if snapshot.replay_lag_seconds > self.tolerated_lag_seconds else None)


def rule(
    name: str,
    *,
    needs: Sequence[type[Section]],
    uses: Sequence[type[Section]] = (),
    causes: Collection[Effect] = (),
    explained_by: Sequence[Effect] = (),
    tolerated_lag_seconds: float,
    yields_to: Collection[str] = (),
) -> Callable[[Check], Rule]:
    return lambda check: Rule(name, check, needs, uses, causes, explained_by, tolerated_lag_seconds, yields_to)
