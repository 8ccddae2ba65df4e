"""Every demo scene in one database."""

from contextlib import ExitStack
from importlib import import_module

import pytest

from queue_doctor.demo.stage import STAGED
from queue_doctor.model.errors import UnsupportedError
from tests.support.commands import run
from tests.support.servers import fresh_lab

SOURCES = {backend.name: backend.usual_schema for backend in STAGED} | {"oban": "public:oban"}
SYSTEMS = {source: import_module(f"tests.systems.{name}") for name, source in SOURCES.items()}


@pytest.fixture(scope="module")
def crowded(server_url, node):
    with fresh_lab(server_url, node) as lab, ExitStack() as scenes:
        for backend in STAGED:
            scene = import_module(f"queue_doctor.demo.scenes.{backend.name}")
            scenes.enter_context(scene.stage(lab.admin_uri, print))
        lab.sql(run("grants", "--role", lab.role, environment=lab.environment(database_url=lab.admin_url)).stdout)
        lab.set_password()
        yield lab


def faults(report, source):
    return {(each["rule"], tuple(each["queues"])) for each in report["findings"] if each["source"] == source}


def test_one_diagnosis_names_each_fault_under_its_source_and_nothing_healthy(crowded):
    report = crowded.call("diagnose", {"limit": 100})
    assert report["complete"], report["summary"]
    queues = crowded.call("queue_overview", {"limit": 100})["queues"]
    for source, system in SYSTEMS.items():
        assert faults(report, source) == system.DEMO_FAULTS
        assert set(system.DEMO_HEALTHY) <= {queue["queue"] for queue in queues if queue["source"] == source}
        assert not set(system.DEMO_HEALTHY) & {queue for _, named in system.DEMO_FAULTS for queue in named}
    reader = crowded.connect(crowded.url)
    assert all(reader.execute(finding["verify"]).description for finding in report["findings"])


def test_a_source_that_cannot_serve_a_tool_is_named_beside_those_that_can(crowded):
    schedules = crowded.call("schedule_status")
    assert {schedule["source"] for schedule in schedules["schedules"]} == {"pgboss", "bullmq"}
    assert {entry["source"] for entry in schedules["unchecked"]} == SYSTEMS.keys() - {"pgboss", "bullmq"}
    assert schedules["complete"]
    with pytest.raises(UnsupportedError):
        crowded.call("schedule_status", {"source": "bus"})


def test_a_broken_schema_is_reported_and_hides_nothing(crowded):
    crowded.sql("CREATE SCHEMA broken; CREATE TABLE broken.version (version int, cron_on timestamptz)")
    try:
        report = crowded.call("diagnose", {"limit": 100})
    finally:
        crowded.sql("DROP SCHEMA broken CASCADE")
    assert not report["complete"]
    assert 'Schema "broken" looks like pg-boss, but lacks the table job' in report["summary"]
    assert all(faults(report, source) == system.DEMO_FAULTS for source, system in SYSTEMS.items())
