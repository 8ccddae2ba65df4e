"""The tools that change a queue. None is listed or routed unless writes are on."""

from queue_doctor.tools.actions import jobs, queues, recoveries, sweeps
from queue_doctor.tools.tool import AnyTool

ACTIONS: tuple[AnyTool, ...] = (
    jobs.retry_job,
    jobs.retry_jobs,
    sweeps.retry_all_failed,
    jobs.cancel_job,
    jobs.promote_job,
    jobs.promote_jobs,
    queues.add_job,
    queues.pause_queue,
    queues.resume_queue,
    jobs.remove_job,
    jobs.remove_jobs,
    queues.remove_job_scheduler,
    sweeps.clean_queue,
    queues.obliterate_queue,
    jobs.archive_jobs,
    recoveries.release_jobs,
    recoveries.free_key,
    recoveries.skip_holder,
    recoveries.park_jobs,
    recoveries.retry_children,
    recoveries.forget_children,
    recoveries.redrive_dead_letters,
    recoveries.clear_dead_letters,
    recoveries.keep_jobs,
    recoveries.drop_old_ticks,
    recoveries.delete_leftovers,
    recoveries.run_holders,
    recoveries.release_holders,
)
