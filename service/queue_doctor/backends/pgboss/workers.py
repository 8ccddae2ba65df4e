"""The processes that have registered themselves in the `instance` table: which queues they serve, and supervise."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from queue_doctor.backends.pgboss.layout import INTERNAL_PREFIX, Layout
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question, no_read
from queue_doctor.db.sql import epoch, optional_time
from queue_doctor.model.backlog import Backlogs, QueueBacklog
from queue_doctor.model.maintenance import Maintenance, Sweep
from queue_doctor.model.queues import ActiveCohort, ActiveJobs, JobCounts, Queue, Queues
from queue_doctor.model.snapshot import Section, Sections
from queue_doctor.model.storage import Leftovers

TELLING_LEFTOVERS = 100
IS_BEATING = "heartbeat_on + 3 * heartbeat_seconds * interval '1s' > now()"
_PERIODS_TO_SETTLE = 3


@dataclass(frozen=True)
class Supervisors:
    period_seconds: float
    first_started_at: datetime | None
    last_seen_at: datetime | None


@dataclass(frozen=True)
class Processes(Section):
    """As it stands with no arguments, nothing is known."""

    title = "its processes"
    is_on_record: bool = False
    is_any_alive: bool = False
    has_newcomer: bool = False
    """A process lists its workers only from its first heartbeat on."""
    served: Collection[str] = ()
    once_served: Collection[str] = ()
    live_supervisors: Supervisors | None = None
    dead_supervisors: Supervisors | None = None
    last_death_by: datetime | None = None
    """The latest heartbeat that was first to be missed by a process which did not stop in good order."""

    def has_consumer(self, queue: str, *, is_untouched: bool) -> bool | None:
        """A process that calls fetch() lists no worker, so a queue's absence alone proves nothing."""
        if queue in self.served:
            return True
        is_abandoned = queue in self.once_served or not self.is_any_alive
        is_known = is_abandoned or self.passes_over(queue, is_untouched=is_untouched)
        return False if self.is_on_record and not self.has_newcomer and is_known else None

    def passes_over(self, queue: str, *, is_untouched: bool) -> bool:
        return is_untouched and bool(self.served) and not self.has_newcomer and queue not in self.once_served


def listed(layout: Layout) -> str | None:
    """The declaration's SELECT of the workers."""
    if not layout.can_read("instance", "workers"):
        return None
    return f"""
        SELECT concat(host, ':', pid, ' ', left(id::text, 4)) AS name, {epoch("started_on")} AS started_at,
               ARRAY(SELECT DISTINCT queue#>>'{{}}' FROM jsonb_path_query(workers, '$[*].queue') AS queue
                     WHERE NOT starts_with(queue#>>'{{}}', '{INTERNAL_PREFIX}')) AS queues,
               {epoch("coalesce(stopped_on, heartbeat_on)")} AS last_seen_at,
               stopped_on IS NULL AND {IS_BEATING} AS is_alive, stopped_on IS NOT NULL AS stopped_cleanly
        FROM {layout.name_of("instance")}
    """


def _ask(question: Question) -> Ask | None:
    layout = question.layout
    if not layout.can_read("instance", "workers"):
        return None
    is_alive = f"stopped_on IS NULL AND {IS_BEATING}"
    died_by = "max(heartbeat_on + (heartbeat_seconds + 1) * interval '1s') FILTER (WHERE stopped_on IS NULL)"
    processes = f"""
        SELECT {is_alive} AS is_alive, supervise, bool_or(heartbeat_on <= started_on) AS has_newcomer,
               {epoch("min(started_on)")} AS first_started_at, {epoch("max(heartbeat_on)")} AS last_seen_at,
               {epoch(died_by)} AS died_by,
               max(greatest(config->'superviseIntervalSeconds', config->'monitorIntervalSeconds')::float8) AS period
        FROM {layout.name_of("instance")} GROUP BY 1, 2
    """
    workers = f"""
        SELECT worker#>>'{{}}' AS name, bool_or({is_alive}) AS is_alive
        FROM {layout.name_of("instance")}, jsonb_path_query(workers, '$[*].queue') AS worker GROUP BY 1
    """
    return Ask({"processes": processes, "workers": workers})


def _parse(_question: Question, answers: Answers) -> Sections:
    processes, workers = answers["processes"], answers["workers"]
    supervisors = {
        row["is_alive"]: Supervisors(
            row["period"], optional_time(row["first_started_at"]), optional_time(row["last_seen_at"])
        )
        for row in processes
        if row["supervise"] and row["period"]
    }
    deaths = [row["died_by"] for row in processes if not row["is_alive"] and row["died_by"]]
    found = Processes(
        is_on_record=bool(processes),
        is_any_alive=any(row["is_alive"] for row in processes),
        has_newcomer=any(row["is_alive"] and row["has_newcomer"] for row in processes),
        served={row["name"] for row in workers if row["is_alive"] and not row["name"].startswith(INTERNAL_PREFIX)},
        once_served={row["name"] for row in workers},
        live_supervisors=supervisors.get(True),
        dead_supervisors=supervisors.get(False),
        last_death_by=optional_time(max(deaths, default=None)),
    )
    return {Processes: found}


def _with_consumers(question: Question, _answers: Answers) -> Sections:
    found, processes = question.found, question.found[Processes]

    def served(backlog: QueueBacklog) -> QueueBacklog:
        queue, counts = (
            found[Queues].by_name.get(backlog.queue, Queue(backlog.queue)),
            found[JobCounts].by_queue[backlog.queue],
        )
        waited = found.now - backlog.oldest_due_at
        would_show = waited > question.plan.short_wait and waited.total_seconds() < (
            queue.keep_finished_seconds or math.inf
        )
        is_untouched = would_show and not backlog.last_taken_at and not counts.failed + counts.retrying
        return replace(
            backlog,
            has_consumer=processes.has_consumer(backlog.queue, is_untouched=is_untouched),
            is_passed_over=processes.passes_over(backlog.queue, is_untouched=is_untouched),
        )

    return {Backlogs: replace(found[Backlogs], entries=[served(backlog) for backlog in found[Backlogs].entries])}


def _maintenance(question: Question, _answers: Answers) -> Sections:
    """When a supervisor last made a pass, and what it has left undone."""
    read = question.found
    passes = (queue.supervised_at for queue in read[Queues].by_name.values() if queue.supervised_at)
    last_pass_at, leftovers = max(passes, default=None), read.get(Leftovers)
    undone = [
        *map(reclaimable_from, read[ActiveJobs].cohorts),
        *(group.overdue_since for group in (leftovers.groups if leftovers else ()) if group.jobs >= TELLING_LEFTOVERS),
    ]
    sweep = Sweep(
        "supervisor",
        "takes back the jobs of dead workers, or deletes old jobs",
        last_pass_at,
        period_seconds=_period(read[Processes], last_pass_at, read.now) if last_pass_at else None,
        overdue_since=min((at for at in undone if at and at < read.now), default=None),
        takes_back_jobs=True,
    )
    return {Maintenance: Maintenance([sweep])}


def reclaimable_from(cohort: ActiveCohort) -> datetime | None:
    if cohort.heartbeat_seconds and cohort.last_heartbeat_at:
        return cohort.last_heartbeat_at + timedelta(seconds=cohort.heartbeat_seconds)
    if cohort.first_started_at and cohort.expiry_seconds is not None:
        return cohort.first_started_at + timedelta(seconds=cohort.expiry_seconds)
    return None


def _period(processes: Processes, last_pass_at: datetime, now: datetime) -> float | None:
    """A known period makes silence a warning, so it is given only where a pass is really owed."""
    if live := processes.live_supervisors:
        settled = now - _PERIODS_TO_SETTLE * timedelta(seconds=live.period_seconds)
        is_just_back = last_pass_at < settled < (live.first_started_at or now)
        return None if is_just_back else live.period_seconds
    # With every process stopped, the application may simply be off. With a later pass, someone else supervises.
    if (
        (dead := processes.dead_supervisors)
        and dead.last_seen_at
        and processes.is_any_alive
        and not processes.has_newcomer
    ):
        return dead.period_seconds if last_pass_at <= dead.last_seen_at + timedelta(minutes=1) else None
    return None


FACTS = (
    Fact("the processes", [Processes], _ask, _parse),
    Fact("the supervisor", [Maintenance], no_read, _maintenance, uses=[Processes, Queues, ActiveJobs]),
    Fact("the consumers", [Backlogs], no_read, _with_consumers, after=[JobCounts], uses=[Backlogs, Processes]),
)
