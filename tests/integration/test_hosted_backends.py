"""Each queue system's own reads, on a server that refuses one of the system functions or catalogs that they use."""

from importlib import import_module
from types import SimpleNamespace

import pytest

from queue_doctor.backends import BACKENDS
from queue_doctor.model.storage import BulkyJobs
from tests.integration.test_hosted import COSTS, raising, revoked
from tests.support.lab import findings, gaps
from tests.support.servers import fresh_lab
from tests.systems import bullmq

DRIFT, SIZES, PILEUP = "schema-drift", "oversized-payload", "cron-pileup"
# Each function or catalog, and the rules of each system that cannot be checked without it.
OWN_COSTS = {
    "pg_index": {"pgboss": {DRIFT}, "bullmq": {DRIFT}, "graphile": {DRIFT}, "river": {DRIFT}},
    "pg_proc": {"pgboss": {DRIFT}, "bullmq": {DRIFT}, "graphile": {DRIFT}, "cortex": {DRIFT}, "river": {DRIFT}},
    "pg_relation_size": {},
    "pg_column_size": {backend.name: {SIZES} for backend in BACKENDS if BulkyJobs in backend.sections}
    | {"graphile": {SIZES, PILEUP}},
    "has_column_privilege": {"cortex": {SIZES}},
    "pg_partition_tree": {},
    "pg_stat_activity": {},
    "pg_stat_get_activity": {},
    "pg_backend_pid": {},
    "pg_is_in_recovery": {},
    "set_config": {},
}
SERVER_RULES = {rule for rules in COSTS.values() for rule in rules}


@pytest.fixture(scope="module", params=BACKENDS, ids=lambda backend: backend.name)
def system(request, server_url, node):
    """A storm, stuck jobs and a stopped queue, as far as the system can have them."""
    scenes = import_module(f"tests.systems.{request.param.name}")
    with fresh_lab(server_url, node) as lab:
        scenes.fill(lab, scenes.install(lab, scenes.VERSIONS[-1], "work"), "work")
        yield SimpleNamespace(name=request.param.name, lab=lab, report=lab.diagnose())


def faults(report):
    return {(each["rule"], each["severity"], *each["queues"]) for each in report["findings"]}


def unchecked(report):
    return {gap["rule"] for gap in gaps(report)} - SERVER_RULES


def assert_costs_only(system, report, names):
    assert report["complete"], report["summary"]
    assert faults(report) == faults(system.report) != set()
    lost = {rule for name in names for rule in OWN_COSTS[name].get(system.name, ())}
    assert unchecked(report) == unchecked(system.report) | lost


def test_a_revoked_function_or_catalog_costs_only_its_own_fact(system):
    # Those that cost a system nothing are tried together, below. BullMQ reads the most of them.
    for name in (name for name, costs in OWN_COSTS.items() if system.name in (*costs, "bullmq")):
        with revoked(system.lab, name):
            report = system.lab.diagnose()
        assert_costs_only(system, report, [name])
        assert all(name in gap["reason"] for gap in gaps(report) if gap["rule"] not in unchecked(system.report))


def test_with_all_of_them_revoked_the_faults_are_found_and_the_jobs_are_counted(system):
    def completed():
        return {each["queue"]: each["counts"]["completed"] for each in system.lab.call("queue_overview")["queues"]}

    with revoked(system.lab, *OWN_COSTS):
        report, counted = system.lab.diagnose(), completed()
    assert_costs_only(system, report, OWN_COSTS)
    assert counted == completed()


def test_a_function_that_raises_costs_the_same(system):
    names = ("pg_relation_size", "pg_partition_tree")
    with raising(system.lab, *names):
        assert_costs_only(system, system.lab.diagnose(), names)


def test_old_jobs_are_still_estimated_where_the_size_of_their_table_is_refused(lab):
    bull = bullmq.install(lab, bullmq.VERSIONS[-1], "bullmq")
    bull.add("audit")
    bull.work("audit", 1)
    bull.backdate("audit", 40 * 24 * bullmq.HOUR)
    lab.sql("""
        INSERT INTO bullmq.job (queue, id, seq, name, state, data, opts, added_at_ms, finished_at_ms)
        SELECT queue, 'copy-' || n, n, name, state, to_jsonb(repeat('x', 900)), opts, added_at_ms, finished_at_ms
        FROM bullmq.job, generate_series(1, 20000) AS n; ANALYZE bullmq.job""")
    with revoked(lab, "pg_relation_size"):
        [kept] = findings(lab.diagnose(thresholds={"tableGrowthMinRows": 100}), "table-growth")
    assert (kept["evidence"]["jobs"], kept["evidence"]["isEstimate"]) == (pytest.approx(20_000, rel=0.2), True)


def test_a_bullmq_worker_that_cannot_be_seen_is_not_taken_to_be_missing(lab):
    bull = bullmq.install(lab, bullmq.VERSIONS[-1], "bullmq")
    bull.add("idle", 5)
    bull.backdate("idle", 2 * bullmq.HOUR)
    bull.add("restarting", 1)
    bull.take("restarting", 1)
    lab.sql("UPDATE bullmq.job SET locked_until_ms = date_part('epoch', now()) * 1000 - 5000 WHERE state = 'active'")
    with revoked(lab, "pg_stat_activity"):
        blind = lab.diagnose()
    [unknown], [unserved] = (findings(report, "queue-not-draining") for report in (blind, lab.diagnose()))
    assert "No consumer is attached" in unserved["explanation"]
    assert "No consumer" not in str(unknown)
    # A worker may be there to take the job back, so its lock is given the time for that.
    assert not findings(blind, "stuck-jobs")
