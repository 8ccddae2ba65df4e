"""One rule per file. A rule is a pure function of a snapshot, and its docstring is its reference page."""

from queue_doctor.model.errors import BadArgumentError
from queue_doctor.rules.arrivals_changed import arrivals_changed
from queue_doctor.rules.backlog_growing import backlog_growing
from queue_doctor.rules.blocked_flow import blocked_flow
from queue_doctor.rules.blocked_key import blocked_key
from queue_doctor.rules.connection_exhaustion import connection_exhaustion
from queue_doctor.rules.cron_pileup import cron_pileup
from queue_doctor.rules.crowded_out import crowded_out
from queue_doctor.rules.dead_letter_unattended import dead_letter_unattended
from queue_doctor.rules.dead_queue import dead_queue
from queue_doctor.rules.duplicate_registration import duplicate_registration
from queue_doctor.rules.expiry_overrun import expiry_overrun
from queue_doctor.rules.failure_rate import failure_rate
from queue_doctor.rules.index_unhealthy import index_unhealthy
from queue_doctor.rules.lock_contention import lock_contention
from queue_doctor.rules.maintenance_mode import maintenance_mode
from queue_doctor.rules.maintenance_stalled import maintenance_stalled
from queue_doctor.rules.mapping_mismatch import mapping_mismatch
from queue_doctor.rules.missed_schedule import missed_schedule
from queue_doctor.rules.oversized_payload import oversized_payload
from queue_doctor.rules.poison_job import poison_job
from queue_doctor.rules.queue_not_draining import queue_not_draining
from queue_doctor.rules.restarts_rising import restarts_rising
from queue_doctor.rules.retention_loss import retention_loss
from queue_doctor.rules.retention_off import retention_off
from queue_doctor.rules.retention_pinned import retention_pinned
from queue_doctor.rules.retention_window import retention_window
from queue_doctor.rules.retry_storm import retry_storm
from queue_doctor.rules.run_time_changed import run_time_changed
from queue_doctor.rules.schema_drift import schema_drift
from queue_doctor.rules.sequence_exhaustion import sequence_exhaustion
from queue_doctor.rules.shared.rule import Rule
from queue_doctor.rules.source_removed import source_removed
from queue_doctor.rules.spool_degraded import spool_degraded
from queue_doctor.rules.stuck_jobs import stuck_jobs
from queue_doctor.rules.table_growth import table_growth
from queue_doctor.rules.timers_overdue import timers_overdue
from queue_doctor.rules.unknown_handler import unknown_handler
from queue_doctor.rules.vacuum_blocked import vacuum_blocked
from queue_doctor.rules.work_dropped import work_dropped
from queue_doctor.text import prose

RULES: tuple[Rule, ...] = (
    retry_storm,
    expiry_overrun,
    stuck_jobs,
    missed_schedule,
    duplicate_registration,
    retention_window,
    dead_queue,
    queue_not_draining,
    blocked_flow,
    poison_job,
    dead_letter_unattended,
    maintenance_stalled,
    maintenance_mode,
    retention_off,
    retention_pinned,
    timers_overdue,
    spool_degraded,
    blocked_key,
    work_dropped,
    backlog_growing,
    cron_pileup,
    retention_loss,
    unknown_handler,
    oversized_payload,
    schema_drift,
    table_growth,
    vacuum_blocked,
    lock_contention,
    connection_exhaustion,
    index_unhealthy,
    sequence_exhaustion,
    source_removed,
    arrivals_changed,
    run_time_changed,
    failure_rate,
    restarts_rising,
    mapping_mismatch,
    crowded_out,
)


def find_rule(name: str) -> Rule:
    by_name = {rule.name: rule for rule in RULES}
    if name not in by_name:
        raise BadArgumentError(f'There is no rule "{prose.name(name)}".{prose.did_you_mean(name, by_name)}')
    return by_name[name]
