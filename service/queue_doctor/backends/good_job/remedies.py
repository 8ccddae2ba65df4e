"""GoodJob's recoveries. Workers find what the SQL changes at their next poll."""

from collections.abc import Sequence

from queue_doctor.backends.good_job import tables as t
from queue_doctor.backends.rails import ruby
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.pasted import chosen_by
from queue_doctor.model import remedies as do
from queue_doctor.model.report import Command

LEVERS = {
    do.Lever.SLOTS: "Raise max_threads, or start more processes, if the pool and what the jobs call have room.",
    do.Lever.POLLING: "Check that enable_listen_notify is on, and lower poll_interval.",
    do.Lever.TIME_LIMIT: "Give the job's calls a timeout: GoodJob has none for a job.",
    do.Lever.OWN_WORKERS: "Give the large class a queue with its own threads, as in --queues='bulk:2;-bulk:5'.",
    do.Lever.KEYS: "Give the jobs a finer concurrency key, or a higher perform_limit.",
}


def commands(installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    tables, system = t.Tables(installed.schema), installed.system
    jobs, executions, now = f"{tables.name_of(t.JOBS)} AS job", tables.name_of(t.EXECUTIONS), tables.clock(t.JOBS).now
    not_running = dict.fromkeys(("performed_at", "locked_by_id", "locked_at", "lock_type"), "NULL")

    def update(**values: object) -> str:
        return f"UPDATE {jobs}\nSET {tables.assignments(t.JOBS, **values)}\nWHERE {chosen_by(system, remedy)}"

    def interrupt(**values: object) -> str:
        """Also closes the run that was cut off, as the next worker would have."""
        error = "'GoodJob::InterruptedError: Interrupted, and taken back by hand'"
        closed = tables.assignments(
            t.EXECUTIONS, finished_at=tables.clock(t.EXECUTIONS).now, error=error, error_event=t.INTERRUPTED
        )
        return (
            f"WITH taken AS ({update(**not_running, **values)}\nRETURNING active_job_id)\n"
            f"UPDATE {executions} SET {closed}\nWHERE finished_at IS NULL AND active_job_id IN (TABLE taken);"
        )

    match remedy:
        case do.PauseQueue(queue):
            avoid = "Do not rely on a pause unless enable_pauses is on: workers ignore it by default."
            return [Command(code=ruby("GoodJob.pause(queue: {})", queue), avoid=(avoid,))]
        case do.ResumeQueue(queue):
            avoid = "Do not stop at unpausing the queue: GoodJob.paused also lists paused classes and labels."
            return [Command(code=ruby("GoodJob.unpause(queue: {})", queue), avoid=(avoid,))]
        case do.RestoreConsumer():
            step = "Run `good_job start` with a --queues, or a GOOD_JOB_QUEUES, that covers this name."
            return [Command(step=step)]
        case do.RetryFailed():
            return [
                Command(sql=f"{update(**not_running, finished_at='NULL', scheduled_at=now, error_event=t.RETRIED)};")
            ]
        case do.ReleaseStuck() | do.TakeBack():
            step = (
                "Once it is gone, start a worker for the queue. It takes the jobs back within about 5 minutes, and "
                "they start again from the top. If they stay marked as running, release them."
            )
            avoid = "Do not release by SQL a job whose class includes InterruptErrors: it would not be told."
            return [Command(step=step, sql=interrupt(), avoid=(avoid,))]
        case do.ParkJobs():
            # The clean-up would delete a discarded job.
            step = (
                "Put these jobs off for ten years, which keeps their rows. reschedule_job brings one back. A run that "
                "is under way goes on."
            )
            return [Command(step=step, sql=interrupt(scheduled_at=f"{now} + interval '10 years'"))]
        case do.DropOldTicks():
            error = f"'{t.DISCARDED_BY_HAND}: A later tick is waiting'"
            return [Command(sql=f"{update(finished_at=now, error=error, error_event=t.DISCARDED)};")]
        case do.DeleteFailed() | do.DeleteLeftovers():
            sql = (
                f"WITH deleted AS (DELETE FROM {jobs}\nWHERE {chosen_by(system, remedy)}\nRETURNING active_job_id)\n"
                f"DELETE FROM {executions} WHERE active_job_id IN (TABLE deleted);"
            )
            return [Command(sql=sql)]
    return []
