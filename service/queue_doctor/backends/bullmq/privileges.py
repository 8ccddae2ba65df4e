"""The privileges that each of BullMQ's actions needs, most of them inside the library's functions."""

from collections.abc import Sequence

from queue_doctor.backends.grants import unless
from queue_doctor.backends.privileges import (
    ADD,
    CLEAN,
    DELETE_LEFTOVERS,
    FORGET_CHILDREN,
    FREE_KEY,
    OBLITERATE,
    PARK_JOBS,
    PAUSE,
    PROMOTE,
    RELEASE_HOLDERS,
    RELEASE_JOBS,
    REMOVE,
    RETRY,
    RETRY_CHILDREN,
    RUN_HOLDERS,
    UNSCHEDULE,
    Privilege,
)
from queue_doctor.db.sql import literal

_RETRY, _PROMOTE = RETRY | RETRY_CHILDREN | RUN_HOLDERS, PROMOTE | RUN_HOLDERS
_CLEAN = CLEAN | DELETE_LEFTOVERS | RELEASE_HOLDERS
_DELETE_JOBS = REMOVE | _CLEAN | UNSCHEDULE | OBLITERATE
_RELEASE_PARENT = REMOVE | FORGET_CHILDREN
_FREE_IDS = FREE_KEY | RELEASE_HOLDERS
_LOCK_JOBS = _RETRY | _PROMOTE | _DELETE_JOBS | _RELEASE_PARENT | RELEASE_JOBS | PARK_JOBS
_ALL = _LOCK_JOBS | ADD | PAUSE
_INSERTED = (
    "queue id seq name state data opts priority delay_ms max_attempts added_at_ms process_at_ms dedup_id scheduler_id "
    "parent_queue parent_id parent_key"
)
_RETRIED = (
    "state seq process_at_ms processed_at_ms finished_at_ms return_value failed_reason stacktrace attempts_made "
    "attempts_started pending_deps"
)
_PARKED = "state lock_token locked_until_ms stalled_count delay_ms process_at_ms"
PRIVILEGES = (
    Privilege("SELECT", "job", _LOCK_JOBS | ADD | FREE_KEY),
    Privilege("LOCK", "job", _LOCK_JOBS, "state", is_granted_whole=True),
    Privilege("INSERT", "job", ADD | PARK_JOBS, _INSERTED, is_granted_whole=True),
    Privilege("UPDATE", "job", _RETRY, _RETRIED, is_granted_whole=True),
    Privilege("UPDATE", "job", _PROMOTE, "state seq process_at_ms delay_ms", is_granted_whole=True),
    # Removing a child can release its parent.
    Privilege("UPDATE", "job", _RELEASE_PARENT, "state seq process_at_ms pending_deps", is_granted_whole=True),
    Privilege("UPDATE", "job", RELEASE_JOBS, "state seq lock_token locked_until_ms", is_granted_whole=True),
    Privilege("UPDATE", "job", PARK_JOBS, _PARKED, is_granted_whole=True),
    Privilege("DELETE", "job", _DELETE_JOBS),
    Privilege("USAGE", "job_seq", _RETRY | _PROMOTE | _RELEASE_PARENT | ADD | RELEASE_JOBS | PARK_JOBS),
    Privilege("SELECT", "job_dependency", _RETRY | _RELEASE_PARENT | _CLEAN | OBLITERATE),
    Privilege("UPDATE", "job_dependency", _RETRY, "status value", is_granted_whole=True),
    Privilege("DELETE", "job_dependency", _RELEASE_PARENT | _CLEAN),
    # Every action can publish an event, and one event in 256 trims the queue's older ones.
    Privilege("SELECT", "event", _ALL, "queue id"),
    Privilege("SELECT", "event", RUN_HOLDERS | RELEASE_HOLDERS, "event data created_at_ms"),
    Privilege("INSERT", "event", _ALL, "queue event data created_at_ms", is_granted_whole=True),
    Privilege("DELETE", "event", _ALL),
    Privilege("USAGE", "event_seq", _ALL),
    Privilege("SELECT", "meta", _ALL),
    Privilege("INSERT", "meta", PAUSE | OBLITERATE),
    Privilege("UPDATE", "meta", PAUSE | OBLITERATE, "value", is_granted_whole=True),
    Privilege("DELETE", "meta", PAUSE | OBLITERATE),
    Privilege("SELECT", "scheduler", UNSCHEDULE, "queue scheduler_id name pattern every_ms tz next_run_ms"),
    Privilege("SELECT", "scheduler", OBLITERATE, "queue scheduler_id"),
    Privilege("SELECT", "scheduler", PARK_JOBS, "queue scheduler_id next_run_ms iteration_count limit_count"),
    Privilege("LOCK", "scheduler", UNSCHEDULE, "producer_id"),
    Privilege("DELETE", "scheduler", UNSCHEDULE | OBLITERATE),
    Privilege("SELECT", "rate_limit", OBLITERATE, "queue"),
    Privilege("SELECT", "rate_limit", RELEASE_JOBS, "queue expire_at_ms"),
    Privilege("DELETE", "rate_limit", OBLITERATE),
    Privilege("SELECT", "metrics", OBLITERATE, "queue"),
    Privilege("DELETE", "metrics", OBLITERATE),
    Privilege("SELECT", "dedup", REMOVE | OBLITERATE, "queue dedup_id job_id", is_optional=True),
    Privilege("SELECT", "dedup", _FREE_IDS | PARK_JOBS, "queue dedup_id job_id expire_at_ms", is_optional=True),
    Privilege("LOCK", "dedup", OBLITERATE | _FREE_IDS, "expire_at_ms", is_optional=True),
    # Parking a job starts the one that keepLastIfActive has stored behind it.
    Privilege("INSERT", "dedup", PARK_JOBS, "queue dedup_id job_id expire_at_ms", is_optional=True),
    Privilege("UPDATE", "dedup", PARK_JOBS, "job_id expire_at_ms", is_optional=True),
    Privilege("SELECT", "dedup_next", PARK_JOBS, "queue dedup_id payload", is_optional=True),
    Privilege("DELETE", "dedup", REMOVE | OBLITERATE | _FREE_IDS | PARK_JOBS, is_optional=True),
    Privilege("SELECT", "dedup_next", OBLITERATE, "queue", is_optional=True),
    Privilege("DELETE", "dedup_next", OBLITERATE | PARK_JOBS, is_optional=True),
    Privilege("EXECUTE", "publish_event(text, text, jsonb)", _ALL),
    Privilege("EXECUTE", "reprocess_job", _RETRY),
    Privilege("EXECUTE", "promote(text, text)", _PROMOTE),
    Privilege("EXECUTE", "remove(text, text, boolean)", REMOVE),
    Privilege("EXECUTE", "dedup_on_removal", REMOVE | PARK_JOBS),
    Privilege("EXECUTE", "requeue_dedup_next", PARK_JOBS),
    Privilege("EXECUTE", "move_active_to_wait", RELEASE_JOBS),
    Privilege("EXECUTE", "move_parent_to_wait", _RELEASE_PARENT),
    Privilege("EXECUTE", "add_job(text, text, text, jsonb, jsonb)", ADD),
    Privilege("EXECUTE", "add_job_unlocked", ADD),
    Privilege("EXECUTE", "lock_producer_queues", ADD),
    Privilege("EXECUTE", "next_job_id(text)", ADD | PARK_JOBS),
    # Called when the id that comes next is one that the application has given to a job of its own.
    Privilege("EXECUTE", "handle_duplicated_job", ADD),
    Privilege("EXECUTE", "job_id_seq_name", ADD | PARK_JOBS | OBLITERATE),
    Privilege("EXECUTE", "pause(text, boolean)", PAUSE | OBLITERATE),
    Privilege("EXECUTE", "remove_job_scheduler", UNSCHEDULE),
    Privilege("EXECUTE", "obliterate(text, integer, boolean)", OBLITERATE),
    Privilege("EXECUTE", "pg_notify", _ALL, is_built_in=True),
    Privilege("EXECUTE", "pg_try_advisory_xact_lock(bigint)", _ALL, is_built_in=True),
    Privilege("EXECUTE", "pg_advisory_xact_lock_shared(integer, integer)", ADD, is_built_in=True),
    Privilege("EXECUTE", "pg_advisory_xact_lock(integer, integer)", OBLITERATE, is_built_in=True),
)


def id_sequence_grants(schema: str, role: str) -> Sequence[str]:
    """Grants the queues' id sequences, which add_job uses where it may."""
    # Not ALL SEQUENCES: the schema may hold the application's own too.
    id_sequences = (
        "DECLARE found_name text; BEGIN FOR found_name IN SELECT oid::regclass::text FROM pg_class "
        f"WHERE relnamespace = {literal(schema)}::regnamespace AND relkind = 'S' AND relname ~ '^bullmq_jid_' "
        f"LOOP EXECUTE format('GRANT USAGE ON SEQUENCE %s TO %s', found_name, {literal(role)}); END LOOP; END"
    )
    return (
        "-- Each queue numbers its jobs from its own sequence. In a queue made after this, added jobs get random ids.",
        unless("undefined_table", id_sequences),
    )
