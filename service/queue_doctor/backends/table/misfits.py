"""Reads the rows that a block does not account for, so that none of them passes for a sign of health."""

from collections.abc import Sequence

from queue_doctor.backends.declaration import Phase
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Installed, Pool, Question, Size
from queue_doctor.backends.reader.jobs import jobs_in
from queue_doctor.db.sql import bound, epoch, optional_time, time_of
from queue_doctor.model.misfits import DoubtfulTimes, StrayRows, Strays
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.snapshot import Sections

_STRAY_PHASES = (Phase.STRAY, Phase.ARCHIVED_STRAY)
_MOST_GROUPS = 200
_IS_AHEAD = "greatest(created_at, started_at) > now() + interval '20 min'"
"""No clock is that far out, and no two time zones are closer than that but for a few."""
_IS_ANCIENT = "created_at < timestamptz '2000-01-01Z'"


def strays(known_values: Sequence[str], *, has_state_column: bool) -> Fact:
    def ask(question: Question) -> Ask | None:
        if not (phases := [phase for phase in _STRAY_PHASES if phase in question.system.rows]):
            return None
        latest = epoch("max(greatest(created_at, started_at, failed_at))")
        select = f"""
            SELECT queue, left(state, 100) AS state, count(*) AS jobs, {latest} AS latest_at
            FROM stray_rows GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2 LIMIT {_MOST_GROUPS}
        """
        pool = Pool("stray_rows", phases, "queue state created_at started_at failed_at", size=Size.BACKLOG)
        return Ask({"strays": select}, [pool])

    def parse(_question: Question, answers: Answers) -> Sections:
        groups = [
            Strays(
                row["queue"], row["state"] if has_state_column else None, row["jobs"], optional_time(row["latest_at"])
            )
            for row in answers["strays"]
        ]
        return {StrayRows: StrayRows(groups, known_values)}

    # No index leads to such rows.
    return Fact("the rows that match no state", [StrayRows], ask, parse, is_slow_moving=True)


def _ask_times(question: Question) -> Ask:
    may_be_old = f"arrived_at > {bound(question.plan.now - question.plan.long_wait)} IS NOT TRUE"
    waits = "is_waiting AND arrived_at IS NULL AND is_blocked IS NOT TRUE"
    runs = f"is_running AND coalesce(started_at, lease_ends_at) IS NULL AND {may_be_old}"
    select = f"""
        SELECT queue, count(*) FILTER (WHERE {waits}) AS waiting, count(*) FILTER (WHERE {runs}) AS running,
               {epoch(f"max(greatest(created_at, started_at)) FILTER (WHERE {_IS_AHEAD})")} AS ahead,
               {epoch(f"min(created_at) FILTER (WHERE {_IS_ANCIENT})")} AS ancient
        FROM doubtful_jobs GROUP BY 1
    """
    pool = Pool(
        "doubtful_jobs",
        [Phase.WAITING, Phase.RUNNING, Phase.FAILED],
        "queue is_waiting is_running is_blocked created_at arrived_at started_at lease_ends_at",
        f"{waits} OR {runs} OR {_IS_AHEAD} OR {_IS_ANCIENT}",
        since=question.plan.window_start,
    )
    return Ask({"doubtful": select}, [pool])


def _parse_times(_question: Question, answers: Answers) -> Sections:
    rows = answers["doubtful"]
    waiting, running = ({row["queue"]: row[name] for row in rows if row[name]} for name in ("waiting", "running"))
    ahead, ancient = (
        {row["queue"]: time_of(row[name]) for row in rows if row[name] is not None} for name in ("ahead", "ancient")
    )
    return {DoubtfulTimes: DoubtfulTimes(waiting, running, ahead, ancient)}


TIMES = Fact("the jobs' times", [DoubtfulTimes], _ask_times, _parse_times)


def query_for(installed: Installed, proof: Proof) -> str | None:
    system, queues = installed.system, [proof.queue or ""]
    if proof.topic is Topic.STRAYS:
        phases = [phase for phase in _STRAY_PHASES if phase in system.rows]
        return f"SELECT state, count(*)\nFROM {jobs_in(system, phases, 'state', queues=queues)} AS job GROUP BY 1;"
    if proof.topic is Topic.CLOCKS:
        jobs = jobs_in(system, None, "created_at started_at", queues=queues)
        return f"SELECT now(), min(created_at), max(greatest(created_at, started_at))\nFROM {jobs} AS job;"
    return None
