"""SQL for a person to paste: the proofs of findings, and the jobs that a recovery step is about.

It is built from the expressions that the reads use, so a proof cannot disagree with its finding.
"""

from collections.abc import Mapping, Sequence

from queue_doctor.backends.declaration import IdType, Phase, System
from queue_doctor.backends.reader.error_groups import has_error, labelled_error
from queue_doctor.backends.reader.errors import FAILURE_PHASES, failed_since
from queue_doctor.backends.reader.jobs import IS_DUE, TRIED, is_in, jobs_in, names_in, without_shortcuts
from queue_doctor.backends.reader.pileups import waiting_ticks
from queue_doctor.backends.reader.running import declared, is_stuck
from queue_doctor.backends.reader.runs import finished_phases
from queue_doctor.backends.reader.slices import in_slice
from queue_doctor.backends.reader.storage import STORED_PHASES, old_jobs
from queue_doctor.db.sql import as_shown, bound, is_one_of, literal, with_literals
from queue_doctor.model import remedies as do
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.storage import LONG_KEPT
from queue_doctor.triage.fingerprint import READ_CHARACTERS

_MESSAGE = f"left(error, {READ_CHARACTERS})"


def _error_columns(system: System) -> tuple[str, str]:
    """The columns that a job's error is known by, and the SQL for its label."""
    return ("error error_label", "error_label") if system.columns.error_label else ("error", "''")


def _set_in(subquery: str) -> str:
    return subquery.replace("\n", "\n  ")


def _has_id(system: System, ids: Sequence[str]) -> str:
    if system.id_type is IdType.TEXT:
        return is_one_of("id", ids)
    return f"id IN ({', '.join(str(int(each)) if system.id_type is IdType.INTEGER else literal(each) for each in ids)})"


def query_for(declared_system: System, proof: Proof) -> str:
    system, queues = without_shortcuts(declared_system), [proof.queue or ""]
    since = bound(proof.since) if proof.since else "now()"
    errors, label = _error_columns(system)

    def jobs(phases: Phase | Sequence[Phase], columns: str, start: str | Mapping[Phase, str] | None = None) -> str:
        return f"FROM {_set_in(jobs_in(system, phases, columns, queues=queues, since=start))} AS job"

    def shown(column: str) -> str:
        is_generated = column.endswith("id") and system.id_type is not IdType.TEXT
        return column if is_generated else as_shown(column, proof.shown_ids)

    match proof.topic:
        case Topic.ERRORS:
            select = (
                f"SELECT {labelled_error(proof, _MESSAGE, label)}, state, count(*)\n"
                f"{jobs(FAILURE_PHASES, f'state {errors} is_failed has_failed failed_at', {Phase.DELETED: since})}\n"
                f"WHERE {failed_since(since)} GROUP BY 1, 2 ORDER BY 3 DESC"
            )
        case Topic.RUN_TIMES:
            select = (
                "SELECT id, finished_at - started_at AS ran, expiry_seconds, ending\n"
                f"{jobs(TRIED, 'id started_at finished_at expiry_seconds ending is_failed has_failed failed_at')}\n"
                f"WHERE {failed_since(since)} ORDER BY ran DESC LIMIT 20"
            )
        case Topic.CLOSE_CALLS:
            select = (
                "SELECT id, finished_at - started_at AS ran, expiry_seconds\n"
                f"{jobs(Phase.COMPLETED, 'id started_at finished_at expiry_seconds', since)} ORDER BY ran DESC LIMIT 20"
            )
        case Topic.HOURS:
            of_task = f" AND {is_one_of('task', [proof.task])}" if proof.task else ""
            figures = "is_failed attempts started_at finished_at" + " task" * bool(of_task)
            select = (
                "SELECT date_trunc('hour', finished_at) AS hour, count(*) AS finished,\n"
                "  count(*) FILTER (WHERE is_failed) AS failed, round(avg(attempts), 1) AS starts_per_job,\n"
                "  percentile_disc(0.5) WITHIN GROUP (ORDER BY finished_at - started_at) AS run_time\n"
                f"{jobs(finished_phases(system), figures)}\n"
                f"WHERE finished_at >= {since}{of_task} GROUP BY 1 ORDER BY 1 DESC"
            )
        case Topic.ACTIVE:
            columns = {
                "started_at": "now() - started_at AS age",
                "heartbeat_at": "now() - heartbeat_at AS silent",
                "lease_ends_at": "CASE WHEN isfinite(lease_ends_at) THEN now() - lease_ends_at END AS past_lease",
                "expiry_seconds": "expiry_seconds",
                "worker": shown("worker"),
            }
            names = declared(system, " ".join(columns))
            select = (
                f"SELECT {shown('id')}, {', '.join(columns[name] for name in names)}\n"
                f"{jobs(Phase.RUNNING, ' '.join(['id', *names]))} ORDER BY {names[0]} LIMIT 20"
            )
        case Topic.BACKLOG:
            select = (
                "SELECT count(*) AS due, min(waiting_since) AS first_due\n"
                f"{jobs(Phase.WAITING, 'waiting_since due_at is_blocked')}\n"
                f"WHERE {IS_DUE}"
            )
        case Topic.STATES:
            select = (
                f"SELECT count(*) AS failed, count(*) FILTER (WHERE finished_at < {since}) AS before_window\n"
                f"{jobs(Phase.FAILED, 'finished_at')}"
            )
        case Topic.KEYS:
            select = (
                f"SELECT {shown('key')},\n  key_holder AS holder, count(*) AS waiting\n"
                f"{jobs(Phase.WAITING, 'id key key_holder due_at')}\n"
                "WHERE key_holder <> id AND coalesce(due_at <= now(), true) GROUP BY 1, 2 ORDER BY 3 DESC LIMIT 20"
            )
        case Topic.REDELIVERIES:
            select = (
                f"SELECT {shown('id')}, state, silent_starts\n{jobs(TRIED, 'id state silent_starts')}\n"
                "WHERE silent_starts > 0 ORDER BY 3 DESC LIMIT 20"
            )
        case Topic.PILEUPS:
            select = (
                f"SELECT {shown('schedule')}, count(DISTINCT tick) AS ticks, min(sent_at), max(sent_at)\n"
                f"FROM {waiting_ticks(system, queues)} AS job GROUP BY 1 ORDER BY 2 DESC LIMIT 20"
            )
        case Topic.BLOCKED_FLOWS if system.flows:
            select = (
                f"SELECT {shown('id')},\n  child_queue, {shown('child_id')},\n  child_state\n"
                f"FROM ({system.flows.dead_ends}) AS job WHERE {is_in('queue', queues)} LIMIT 20"
            )
        case Topic.SIZES:
            select = (
                f"SELECT {shown('id')}, payload_bytes AS stored_bytes, error_bytes,\n"
                f"  CASE WHEN payload_bytes < 1000000 THEN {system.unpacked_bytes} END AS unpacked_bytes\n"
                f"{jobs(STORED_PHASES, 'id payload payload_bytes error_bytes')}\n"
                "ORDER BY greatest(payload_bytes, error_bytes) DESC NULLS LAST LIMIT 3"
            )
        case Topic.LEFTOVERS:
            old = old_jobs(system, "now()", "finished_at", queues)
            select = f"SELECT count(*) AS jobs, min(finished_at) AS oldest\nFROM {_set_in(old)} AS job"
        case Topic.MAINTENANCE:
            select = (
                "SELECT name, to_timestamp(last_ran_at) AS last_ran_at, to_timestamp(overdue_since) AS overdue_since\n"
                f"FROM ({system.sweeps}) AS sweep"
            )
        case _:
            raise NotImplementedError(f"A system with its own fact must prove {proof.topic} itself.")
    return f"{select};"


def of_slice(system: System, retry: do.RetryFailed, id_column: str = "id") -> str:
    """More of a condition, from its AND on, that keeps a retry to its slice. Empty if it has none."""
    if retry.only is None:
        return ""
    where = in_slice(system, retry.only)
    jobs = jobs_in(without_shortcuts(system), Phase.FAILED, "id", queues=[retry.queue], where=where)
    return with_literals(f"\nAND {id_column} IN {_set_in(jobs)}")


def chosen_by(declared_system: System, remedy: do.Remedy) -> str:
    """A condition on the job's row `job`: those that a remedy is about, and that are still as they were then.

    The phase is tested outside the subquery too, so that PostgreSQL tests it again on a row that has just changed.
    """
    system, job = without_shortcuts(declared_system), declared_system.columns
    phases: tuple[Phase, ...]
    match remedy:
        case do.RetryFailed(queue, error, start, end, batch):
            errors, label = _error_columns(system)
            phases, jobs = (Phase.FAILED,), jobs_in(system, Phase.FAILED, f"id {errors} finished_at", queues=[queue])
            test = (
                f"finished_at >= {bound(start)} AND finished_at < {bound(end)}\n"
                f"AND {has_error(error, _MESSAGE, label)}{of_slice(system, remedy)}\nORDER BY id LIMIT {batch}"
            )
        case do.ReleaseStuck(queue, as_of, limits):
            test = f"started_at > {bound(as_of)} IS NOT TRUE\nAND {is_stuck(system, limits, bound(as_of))}"
            columns = " ".join(["id", *dict.fromkeys(names_in(system, test))])
            phases, jobs = (Phase.RUNNING,), jobs_in(system, Phase.RUNNING, columns, queues=[queue])
        case do.TakeBack(queue, ids, started_by):
            phases, jobs = (Phase.RUNNING,), jobs_in(system, Phase.RUNNING, "id started_at", queues=[queue])
            test = f"{_has_id(system, ids)} AND started_at <= {bound(started_by)}"
        case do.FreeKey(held, as_of):
            phases, jobs = (Phase.RUNNING,), jobs_in(system, Phase.RUNNING, "id started_at heartbeat_at")
            test = f"{_has_id(system, [held.holder_id or '0'])} AND started_at <= {bound(as_of)}"
            # A holder that is alive has given a sign of life since.
            if last_sign := held.run and held.run.last_heartbeat_at:
                test += f"\nAND heartbeat_at <= {bound(last_sign)} + interval '1 ms'"
        case do.ParkJobs(queue, ids):
            phases, jobs = (Phase.WAITING, Phase.RUNNING), jobs_in(system, None, "id", queues=[queue])
            test = _has_id(system, ids)
        case do.DropOldTicks(queue, key, newest_at):
            phases, jobs = (Phase.WAITING,), waiting_ticks(system, [queue])
            test = f"{is_one_of('schedule', [key])}\nAND sent_at < {bound(newest_at)} - interval '1 ms'"
        case do.DeleteFailed(queue, before):
            phases, jobs = (Phase.FAILED,), jobs_in(system, Phase.FAILED, "id finished_at", queues=[queue])
            test = f"finished_at < {bound(before)}"
        case do.DeleteLeftovers(queue, as_of):
            phases = (Phase.COMPLETED, Phase.FAILED, Phase.CANCELLED)
            jobs = jobs_in(system, None, "id finished_at", queues=[queue])
            test = f"finished_at < {bound(as_of - LONG_KEPT)} LIMIT 10000"
        case _:
            raise NotImplementedError(f"{type(remedy).__name__} is not about chosen jobs.")
    in_phase = "\n  OR ".join(system.rows[phase].where for phase in phases if phase in system.rows)
    return with_literals(f"({in_phase}) AND {job.id} IN (\nSELECT id FROM {_set_in(jobs)} AS job\nWHERE {test})")
