"""What a rule concludes, before a backend has supplied the commands."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from queue_doctor.model.effects import Effect
from queue_doctor.model.remedies import Proof, Remedy, ServerProof
from queue_doctor.model.snapshot import Cause
from queue_doctor.model.usual import FailedWork


class Severity(StrEnum):
    CRITICAL = "critical"
    WARNING = "warning"
    INFO = "info"

    @property
    def rank(self) -> int:
        """Lowest for the worst."""
        return list(Severity).index(self)


class Risk(StrEnum):
    NONE = "none"
    REVERSIBLE = "reversible"
    RERUNS = "reruns"
    DESTRUCTIVE = "destructive"


@dataclass(frozen=True)
class Advice:
    risk: Risk
    text: str
    remedy: Remedy | None = None
    only_if_supported: bool = False
    """Leave the step out where the queue system has no command for it."""


@dataclass(frozen=True, kw_only=True)
class CauseHints:
    """What is used to link a fault to its cause, or to its symptoms."""

    clause: str = ""
    """The fault in a clause that can stand on either side of "because". Empty if it would add nothing."""
    rules_out: Collection[Effect] = ()
    """The effects of its rule that this fault does not have, or that cannot explain it."""
    needs_main_cause: bool = False
    """Whether a cause must account for at least half of its jobs."""
    onset: datetime | None = None
    """When it became a fault, if that is later than `since`. A cause must have begun before this."""
    is_undated: bool = False
    """Nothing says when it began, but no worker could run with it, so it began after the last job was taken."""
    is_from_the_start: bool = False
    """Whether the fault has been there from the start, as with a sweep that has never run."""
    reaches: Collection[str] | None = None
    """The queues that it can harm, if not just its own or, having none, all."""
    reaches_all: bool = False
    """Whether the fault harms every queue, though it names one."""
    shared_keys: Collection[str] = ()
    """Jobs, errors or facts that show two faults to be about the very same thing."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    subject: Sequence[str]
    """What the fault is about. The finding's id comes from it, so it must not change while the fault lasts."""
    severity: Severity
    queues: Sequence[str]
    since: datetime | None
    ongoing: bool
    summary: str
    explanation: str
    evidence: Mapping[str, object]
    """A fault of several queues names them only in lists of objects with a `queue`, which can be filtered."""
    advice: Sequence[Advice]
    avoid: Sequence[str] = ()
    proof: Proof | ServerProof
    last_sign_at: datetime | None = None
    """The end of the time whose log lines would tell of it. By default, now."""
    jobs_affected: int = 0
    """Ranks faults of equal severity."""
    failed_work: Sequence[FailedWork] = ()
    """The failed jobs to keep an eye on, so that the finding stays until they have been dealt with."""
    hints: CauseHints = field(default_factory=CauseHints)
    parts: Sequence["Problem"] = ()
    """For one fault in several queues: how it looks in each, worst first. The advice is taken from these."""
    for_outsiders: "Problem | None" = None
    """What a caller who does not see its queue is told, since it harms that caller's queues too."""
    private_words: Sequence[str] = ()
    """Text from outside the queue's tables that may be another queue's name. A caller with a scope is not shown it."""
    is_of_database: bool = False
    """Every source in the database would report it, so only the first does."""


@dataclass(frozen=True)
class BlindSpot:
    """A part of one queue, or of the installation, that a rule could not judge."""

    queue: str | None
    cause: Cause
    reason: str
    is_optional: bool = False
    """Whether the check needs a grant that users may choose not to give. If so, the report stays complete."""
