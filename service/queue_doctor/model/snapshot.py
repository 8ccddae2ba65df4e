"""Everything that was read from one source at one time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import ClassVar, TypeVar

from queue_doctor.model.errors import DeniedError, ReadError, UnsupportedError
from queue_doctor.text import prose

DEFAULT_WINDOW = timedelta(hours=24)
HISTORY = timedelta(days=7)
"""How far back patterns are counted. A nightly job leaves one row a day, so a day's window is too short."""
_TOLERATED_LAG_SECONDS = 30
_LEAST_INFERRED_LAG_SECONDS = 120
"""A job's times may be estimates, or come from a worker's clock, so they cannot show that a standby is current."""
_DOES_NOT_APPLY = "It does not apply to this queue system."


class Cause(StrEnum):
    UNSUPPORTED = "unsupported"
    DENIED = "denied"
    FAILED = "failed"
    PENDING = "pending"
    DISABLED = "disabled"


@dataclass(frozen=True)
class Unavailable:
    cause: Cause
    reason: str
    is_optional: bool = False
    """A missing optional grant leaves a report complete."""
    applies: bool = True
    """False where the system has no such notion, so that nothing is being missed."""

    @classmethod
    def because_of(cls, error: ReadError) -> "Unavailable":
        causes = {DeniedError: Cause.DENIED, UnsupportedError: Cause.UNSUPPORTED}
        return cls(causes.get(type(error), Cause.FAILED), str(error))

    def as_error(self) -> ReadError:
        errors = {Cause.DENIED: DeniedError, Cause.UNSUPPORTED: UnsupportedError}
        return errors.get(self.cause, ReadError)(self.reason)

    @property
    def is_failure(self) -> bool:
        """Whether the data exists and we could not get it, as opposed to a system that keeps none."""
        return self.cause in (Cause.DENIED, Cause.FAILED) and not self.is_optional


class Section:
    """One kind of fact. A rule names the sections that it needs."""

    title: ClassVar[str]
    is_remembered: ClassVar[bool] = False
    """Whether a rule compares it with an earlier reading."""

    def write_times(self) -> Iterable[datetime]:
        """When rows behind it were written. A standby that holds such a row is no further behind than that."""
        return ()


SectionT = TypeVar("SectionT", bound=Section)
Sections = Mapping[type[Section], Section | Unavailable]


@dataclass(frozen=True)
class Snapshot:
    now: datetime
    """The database's clock."""
    window: timedelta
    sections: Sections
    replay_lag_seconds: float = 0
    earlier: "Snapshot | None" = None
    """The remembered sections, at least a minute ago."""

    def __post_init__(self) -> None:
        # A standby that will not tell its lag can still show a storm, by the age of the storm's own errors.
        if math.isinf(self.replay_lag_seconds):
            written = (at for each in self.sections.values() if isinstance(each, Section) for at in each.write_times())
            ages = [(self.now - at).total_seconds() for at in written if at <= self.now]
            object.__setattr__(
                self, "replay_lag_seconds", max(min(ages, default=math.inf), _LEAST_INFERRED_LAG_SECONDS)
            )

    @property
    def window_start(self) -> datetime:
        return self.now - self.window

    @property
    def is_current(self) -> bool:
        """False on a standby so far behind that its counts would mislead."""
        return self.replay_lag_seconds <= _TOLERATED_LAG_SECONDS

    def lag_gap(self) -> Unavailable:
        lag = self.replay_lag_seconds
        behind = f"up to {prose.duration(lag)}" if math.isfinite(lag) else "an unknown time"
        advice = "Let it catch up, or connect to the primary."
        return Unavailable(Cause.FAILED, f"This server is a standby, {behind} behind its primary. {advice}")

    @property
    def failed_reads(self) -> list[str]:
        return [gap.reason for gap in self.sections.values() if isinstance(gap, Unavailable) and gap.is_failure]

    def gap(self, kind: type[Section]) -> Unavailable | None:
        """Why a section is missing, if it is."""
        found = self.sections.get(kind)
        if found is None:
            return Unavailable(Cause.UNSUPPORTED, _DOES_NOT_APPLY, applies=False)
        return found if isinstance(found, Unavailable) else None

    def get(self, kind: type[SectionT]) -> SectionT | None:
        found = self.sections.get(kind)
        return found if isinstance(found, kind) else None

    def get_earlier(self, kind: type[SectionT]) -> SectionT | None:
        return self.earlier.get(kind) if self.earlier else None

    def __getitem__(self, kind: type[SectionT]) -> SectionT:
        gap = self.gap(kind)
        if gap:
            raise gap.as_error()
        section = self.get(kind)
        assert section is not None
        return section
