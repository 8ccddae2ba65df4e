"""Every rule that a system claims is played for it: in a shared scene, or else in a test of its own."""

from importlib import import_module

import pytest

from queue_doctor.backends import BACKENDS
from queue_doctor.rules import RULES
from tests.conformance.checks import PLAYED

OWN_SCENES = {
    "pgboss": {
        "expiry-overrun": "failure_rules.a_nightly_sweep_that_outgrew_its_expiry",
        "duplicate-registration": "schedule_rules.two_keys_with_one_payload_are_a_duplicate_unlike_its_look_alikes",
        "retention-loss": "pgboss_recovery.work_that_retention_would_delete_is_kept",
    },
    # Its key discards new jobs, where the others' holds them back.
    "bullmq": {
        "blocked-key": "bullmq_recovery.a_dead_workers_job_blocks_its_deduplication_id_until_it_is_put_back",
        "work-dropped": "dropped_work.completed_jobs_that_swallow_new_adds_are_deleted_as_printed",
    },
    "graphile": {"work-dropped": "dropped_work.jobs_that_are_replaced_and_never_taken_are_found"},
    "cortex": {
        "poison-job": "cortex.a_message_that_only_ever_times_out_is_poison_once_it_is_read_past_its_limit",
        "maintenance-stalled": "cortex.a_missing_dead_letter_queue_is_a_note_and_then_breaks_recovery_everywhere",
        "schema-drift": "cortex_causes.a_missing_read_function_is_why_nothing_drains",
    },
    # A dead consumer's messages need no release.
    "pgmq": {"stuck-jobs": "pgmq.a_dead_consumers_messages_are_stuck_until_the_next_read"},
    # It stores no errors, so this shows that the rule stays quiet.
    "procrastinate": {"unknown-handler": "traps.a_task_that_no_worker_has_is_named_only_where_errors_are_stored"},
    "table": {"mapping-mismatch": "table.rows_in_no_state_are_reported_with_their_values"},
    "solid_queue": {"maintenance-stalled": "solid_queue.overdue_scheduled_jobs_are_blamed_on_the_dispatcher"},
    # A cron entry that has never fired leaves no trace.
    "good_job": {"missed-schedule": "good_job.cron_entries_are_judged_by_their_past_ticks"},
    # No other system claims these, but for pg-boss's retention-loss, which counts jobs.
    "queen": {
        "maintenance-mode": "queen_recovery.leaving_maintenance_mode_clears_the_finding",
        "retention-off": "queen_recovery.turning_retention_on_clears_the_finding",
        "retention-pinned": "queen_recovery.removing_an_abandoned_group_clears_its_whole_story",
        "retention-loss": "queen_recovery.unread_messages_are_kept_longer_and_no_other_option_changes",
        "timers-overdue": "queen_recovery.switching_firing_on_clears_the_overdue_timers",
        "spool-degraded": "queen.a_degraded_spool_is_found_on_the_broker_that_has_it",
    },
}


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_every_rule_that_reads_the_systems_own_tables_has_a_scene(backend):
    for scenes in ("failures", "workers", "storage", "limits", "signs"):
        import_module(f"tests.conformance.test_{scenes}")
    claimed = {rule.name for rule in RULES if rule.is_served_by(backend.sections) and not rule.is_served_by(())}
    own = OWN_SCENES.get(backend.name, {})
    assert {rule for rule in claimed if backend.name not in PLAYED[rule]} == own.keys()
    for module, _, test in (name.partition(".") for name in own.values()):
        package = "conformance" if module == "traps" else "integration"
        assert hasattr(import_module(f"tests.{package}.test_{module}"), f"test_{test}")
