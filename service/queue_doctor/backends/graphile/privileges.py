"""The privileges that each of graphile-worker's actions needs. Its tables are under row-level security."""

from collections.abc import Sequence
from hashlib import sha256

from queue_doctor.backends.grants import unless
from queue_doctor.backends.graphile.expressions import NAMED_QUEUES, PAYLOADS, TASKS
from queue_doctor.backends.privileges import (
    ADD,
    CANCEL,
    CLEAN,
    DELETE_LEFTOVERS,
    DROP_OLD_TICKS,
    FREE_KEY,
    OBLITERATE,
    PARK_JOBS,
    PROMOTE,
    RELEASE_HOLDERS,
    RELEASE_JOBS,
    REMOVE,
    RETRY,
    RUN_HOLDERS,
    SKIP_HOLDER,
    Privilege,
)

_RESCHEDULE, _COMPLETE = RETRY | PROMOTE | RUN_HOLDERS, REMOVE | CLEAN | DELETE_LEFTOVERS | DROP_OLD_TICKS
_UNLOCK = RELEASE_JOBS | FREE_KEY | SKIP_HOLDER
_LOCK_JOBS = _RESCHEDULE | CANCEL | _COMPLETE | OBLITERATE | _UNLOCK | PARK_JOBS | RELEASE_HOLDERS
_INSERTED = "job_queue_id task_id payload run_at max_attempts key priority flags"
PRIVILEGES = (
    Privilege("SELECT", PAYLOADS, _LOCK_JOBS | ADD),
    Privilege("LOCK", PAYLOADS, _LOCK_JOBS, "updated_at"),
    Privilege("INSERT", PAYLOADS, ADD, _INSERTED, is_granted_whole=True),
    # add_job names all of these, for replacing a job by its key, even when it is given none.
    Privilege("UPDATE", PAYLOADS, ADD, f"{_INSERTED} attempts last_error updated_at revision"),
    Privilege("UPDATE", PAYLOADS, _RESCHEDULE, "run_at priority attempts max_attempts updated_at"),
    Privilege("UPDATE", PAYLOADS, CANCEL, "last_error attempts updated_at"),
    Privilege("UPDATE", PAYLOADS, _UNLOCK, "locked_at locked_by"),
    Privilege("UPDATE", PAYLOADS, SKIP_HOLDER | PARK_JOBS, "attempts key last_error updated_at"),
    Privilege("UPDATE", PAYLOADS, RELEASE_HOLDERS, "key"),
    Privilege("DELETE", PAYLOADS, _COMPLETE | OBLITERATE),
    Privilege("SELECT", "jobs", OBLITERATE | FREE_KEY, "queue_name task_identifier locked_at"),
    Privilege("SELECT", "jobs", RELEASE_JOBS, "task_identifier locked_at locked_by"),
    Privilege("SELECT", "jobs", DROP_OLD_TICKS),
    Privilege("SELECT", TASKS, _LOCK_JOBS | ADD, "id identifier"),
    Privilege("INSERT", TASKS, ADD, "identifier", is_granted_whole=True),
    Privilege("SELECT", NAMED_QUEUES, ADD, "id queue_name"),
    Privilege("INSERT", NAMED_QUEUES, ADD, "queue_name", is_granted_whole=True),
    Privilege("SELECT", NAMED_QUEUES, OBLITERATE, "id locked_by"),
    Privilege("SELECT", NAMED_QUEUES, _UNLOCK, "id queue_name locked_at locked_by"),
    Privilege("UPDATE", NAMED_QUEUES, OBLITERATE | _UNLOCK, "locked_at locked_by"),
    Privilege("EXECUTE", "add_job", ADD),
    Privilege("EXECUTE", "add_jobs", ADD),
    Privilege("EXECUTE", "reschedule_jobs", _RESCHEDULE),
    Privilege("EXECUTE", "permanently_fail_jobs", CANCEL),
    Privilege("EXECUTE", "complete_jobs", _COMPLETE),
    Privilege("EXECUTE", "force_unlock_workers", RELEASE_JOBS),
    Privilege("EXECUTE", "pg_notify", ADD, is_built_in=True),
)


def policy_grants(schema: str, role: str) -> Sequence[str]:
    # The policy for reading has the role's own name, and a suffix could be cut off at 63 bytes.
    policy = f"queue_doctor_write_{sha256(role.encode()).hexdigest()[:12]}"
    return (
        "-- graphile-worker's functions return whole rows, so this role can read payloads.",
        *(
            unless(
                "duplicate_object",
                f"SET LOCAL lock_timeout = '2s'; CREATE POLICY {policy} ON {schema}.{table} TO {role} USING (true)",
            )
            for table in (PAYLOADS, TASKS, NAMED_QUEUES)
        ),
    )
