"""The privileges that each of pg-boss's actions needs."""

from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.backends.privileges import (
    ADD,
    CANCEL,
    CLEAN,
    CLEAR_DEAD_LETTERS,
    DELETE_LEFTOVERS,
    DROP_OLD_TICKS,
    FREE_KEY,
    KEEP_JOBS,
    OBLITERATE,
    PARK_JOBS,
    PAUSE,
    PROMOTE,
    REDRIVE_DEAD_LETTERS,
    RELEASE_JOBS,
    REMOVE,
    RETRY,
    RETRY_CHILDREN,
    SKIP_HOLDER,
    UNSCHEDULE,
    Privilege,
)
from queue_doctor.db.catalog import Schema

_DELETE_JOBS = REMOVE | CLEAN
_RETRY = RETRY | RETRY_CHILDREN | REDRIVE_DEAD_LETTERS | FREE_KEY
_CANCEL = CANCEL | SKIP_HOLDER | PARK_JOBS | DROP_OLD_TICKS
_DELETE_OTHERS = OBLITERATE | DELETE_LEFTOVERS | CLEAR_DEAD_LETTERS | REDRIVE_DEAD_LETTERS
_LOCK_JOBS = _RETRY | _CANCEL | PROMOTE | _DELETE_JOBS | _DELETE_OTHERS | RELEASE_JOBS | KEEP_JOBS
_INSERTED = (
    "name data priority retry_limit start_after keep_until policy expire_seconds deletion_seconds retry_delay "
    "retry_backoff retry_delay_max dead_letter heartbeat_seconds"
)


def _can_pause(schema: Schema) -> bool:
    return Layout(schema).can_pause


def _counts_retained(schema: Schema) -> bool:
    return schema.has("queue", "retained_count")


PRIVILEGES = (
    Privilege("SELECT", "job", _LOCK_JOBS | ADD),
    Privilege("LOCK", "job", _LOCK_JOBS, "state"),
    Privilege("INSERT", "job", ADD, _INSERTED, is_granted_whole=True),
    # A dead letter, or the job that one becomes, has most of the columns.
    Privilege("INSERT", "job", RELEASE_JOBS | REDRIVE_DEAD_LETTERS),
    Privilege("UPDATE", "job", RELEASE_JOBS, "state output completed_on start_after keep_until"),
    Privilege("UPDATE", "job", RELEASE_JOBS, "heartbeat_on", is_optional=True),
    Privilege("UPDATE", "job", FREE_KEY, "priority"),
    Privilege("UPDATE", "job", KEEP_JOBS, "keep_until"),
    Privilege("UPDATE", "job", _RETRY, "state retry_limit completed_on keep_until"),
    Privilege("UPDATE", "job", _RETRY, "start_after", is_needed_in=_can_pause),
    Privilege("UPDATE", "job", _CANCEL, "state completed_on"),
    Privilege("UPDATE", "job", _CANCEL, "keep_until", is_needed_in=lambda schema: not _can_pause(schema)),
    Privilege("UPDATE", "job", PROMOTE, "start_after keep_until"),
    Privilege("DELETE", "job", _DELETE_JOBS | _DELETE_OTHERS),
    Privilege("SELECT", "job_dependency", _CANCEL | _DELETE_JOBS | OBLITERATE, is_optional=True),
    Privilege("SELECT", "job_dependency", RETRY_CHILDREN | DELETE_LEFTOVERS, is_optional=True),
    Privilege("SELECT", "instance", RELEASE_JOBS | SKIP_HOLDER, is_optional=True),
    Privilege("SELECT", "queue", _RETRY | PROMOTE | ADD | PAUSE | OBLITERATE | RELEASE_JOBS),
    Privilege(
        "SELECT", "queue", CLEAN | DELETE_LEFTOVERS, is_needed_in=lambda schema: Layout(schema).links_dead_letters
    ),
    Privilege("SELECT", "queue", REMOVE, is_needed_in=_counts_retained),
    Privilege(
        "UPDATE", "queue", _DELETE_JOBS, "retained_count total_count", is_optional=True, is_needed_in=_counts_retained
    ),
    Privilege("UPDATE", "queue", PAUSE, "paused_on", is_optional=True),
    Privilege("UPDATE", "queue", FREE_KEY, "singletons_active", is_optional=True),
    Privilege("DELETE", "queue", OBLITERATE),
    Privilege("SELECT", "schedule", UNSCHEDULE | OBLITERATE, "name key cron timezone"),
    Privilege("SELECT", "schedule", DROP_OLD_TICKS),
    Privilege("DELETE", "schedule", UNSCHEDULE),
    Privilege("SELECT", "subscription", OBLITERATE, "name event"),
    Privilege("EXECUTE", "delete_queue(text)", OBLITERATE),
    Privilege("SELECT", "job_common", OBLITERATE, "name", is_optional=True),
    Privilege("DELETE", "job_common", OBLITERATE, is_optional=True),
    Privilege("SELECT", "bam", OBLITERATE, "table_name status", is_optional=True),
    Privilege("DELETE", "bam", OBLITERATE, is_optional=True),
    Privilege("EXECUTE", "pg_advisory_xact_lock(bigint)", OBLITERATE, is_built_in=True),
    Privilege(
        "EXECUTE",
        "pg_notify",
        PROMOTE | ADD | PAUSE,
        is_built_in=True,
        is_needed_in=lambda schema: schema.has("queue", "notify"),
    ),
)
