"""What the queue systems for Rails share: how times are stored, Ruby's strings, and the record of past ticks."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import Row, epoch, time_of
from queue_doctor.model.report import Code
from queue_doctor.schedules.spacing import PastTicks

IS_ALIVE_FOR = "interval '5 min'"
"""How long after its last heartbeat both libraries take a process to be alive."""
NO_TIMEOUT = "Active Job has no timeout for a job to overrun."
_LATEST_TICKS = 30


@dataclass(frozen=True)
class Clock:
    """One table's times. Rails writes UTC with no zone, unless the application has chosen timestamptz."""

    has_zone: bool

    @classmethod
    def of(cls, schema: Schema, table: str) -> Self:
        found = schema.tables.get(table)
        return cls(found is not None and found.types.get("created_at", "").endswith("with time zone"))

    def __call__(self, time: str) -> str:
        """Converts either way between a timestamptz and what the table stores."""
        return time if self.has_zone else f"timezone('UTC', {time})"

    @property
    def now(self) -> str:
        return self("now()")


def ruby(template: str, text: str) -> Code:
    """Code with the text as a string in place of {}. Ruby would run what follows an unescaped #."""
    escaped = (
        f"\\{char}" if char in '\\"#' else char if char.isprintable() else f"\\u{{{ord(char):x}}}" for char in text
    )
    call = template.format(f'"{"".join(escaped)}"')
    return Code(language="ruby", text=f"# Run in your application's console: bin/rails console\n{call}")


def past_tick_columns(ticks: str, time: str) -> str:
    """The columns that `past_ticks` reads. `ticks` is a FROM and a WHERE for one schedule, with an index on `time`."""
    last = f"(SELECT max({time}) FROM {ticks})"

    def rest(hours: int) -> str:
        # The second look is for a change of clocks since then.
        return f"""(
            SELECT max({epoch(f"(SELECT min({time}) FROM {ticks} AND {time} > probe) - probe")})
            FROM (SELECT {last} - unnest(ARRAY[{hours}, {hours - 1}]) * interval '1 h' AS probe) AS probes
            WHERE probe >= (SELECT min({time}) FROM {ticks}))"""

    return f"""ARRAY(SELECT {epoch(time)} FROM {ticks} AND {time} IS NOT NULL ORDER BY {time} DESC
                     LIMIT {_LATEST_TICKS}) AS ticks, {rest(24)} AS day_rest, {rest(7 * 24)} AS week_rest"""


def past_ticks(row: Row) -> PastTicks:
    rests = (None if row[name] is None else timedelta(seconds=row[name]) for name in ("day_rest", "week_rest"))
    return PastTicks([time_of(tick) for tick in row["ticks"]], *rests)
