import asyncio
import json
from dataclasses import replace
from datetime import timedelta

import pytest
from psycopg import RawCursor

from queue_doctor.db.catalog import catalog_query, parse_catalog
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.metrics import catalog
from queue_doctor.metrics.samples import samples_of
from queue_doctor.model.errors import NotFoundError, ReadError, UnsupportedError
from queue_doctor.rules import RULES
from queue_doctor.settings.load import load_settings
from queue_doctor.tools import find_tool
from queue_doctor.tools.tool import Context
from tests.support.servers import NODE_SOURCE
from tests.systems.pgboss import VERSIONS

REFUSED = "9.0.3"


def test_every_installed_pg_boss_is_tested_here():
    installed = json.loads((NODE_SOURCE / "package.json").read_text())["dependencies"]
    versions = {spec.rpartition("@")[2] for name, spec in installed.items() if name.startswith("pg-boss")}
    assert versions == {*VERSIONS, REFUSED}


def test_the_installed_schema_version_is_on_the_verified_list(each_lab):
    each_lab.start()
    [source] = each_lab.call("server_info")["sources"]
    assert source["verified"], f"schema version {source['schemaVersion']} is not on the verified list"
    assert each_lab.version in source["versionNote"]
    heartbeats = next(item for item in source["capabilities"] if item["name"] == "heartbeats")
    assert heartbeats["available"] == each_lab.version.startswith("12")


def test_a_newer_version_with_the_same_shape_is_read_and_said_to_be_newer(lab):
    lab.start().fail_jobs("mail", 25)
    lab.sql("UPDATE pgboss.version SET version = 99; ALTER TABLE pgboss.job ADD COLUMN novelty int")
    [source] = lab.call("server_info")["sources"]
    assert (source["verified"], source["versionNote"][:19]) == (False, "Newer than verified")
    assert lab.only_finding("retry-storm")


def test_pg_boss_9_is_refused_by_name(lab):
    name = "pg-boss 9"
    lab.start(REFUSED)
    report = lab.diagnose(database_url=lab.admin_url)
    assert (report["status"], report["complete"], len(report["unchecked"])) == ("unknown", False, len(RULES))
    assert all(words in report["summary"] for words in (name, "no table of queues", "Move to pg-boss 10"))
    info = lab.call("server_info", database_url=lab.admin_url)
    assert not info["ready"]
    assert info["sources"][0]["dialect"].startswith(name)
    with pytest.raises(UnsupportedError, match=name):
        lab.call("failed_jobs", database_url=lab.admin_url)


def test_an_unknown_layout_is_refused_with_what_is_missing(lab):
    lab.start()
    lab.sql("ALTER TABLE pgboss.job RENAME COLUMN expire_seconds TO time_limit")
    report = lab.diagnose()
    assert report["status"] == "unknown"
    assert "lacks job.expire_seconds" in report["summary"]


@pytest.mark.parametrize(
    ("given", "name"), [("Jobs", "jobs"), ('"My Schema; --x"', "My Schema; --x"), ('"user"', "user")]
)
def test_any_schema_name_is_found_and_read(lab, given, name):
    lab.start(schema=given).fail_jobs("mail", 25)
    assert lab.only_finding("retry-storm")["source"] == name
    assert lab.call("queue_overview")["queues"][0]["counts"]["completed"] == 0


def test_several_schemas_are_separate_sources(lab):
    lab.start("11.1.2", schema="old").fail_jobs("mail", 25)
    lab.start(schema="new_one").fail_jobs("mail", 30)
    lab.sql("CREATE TABLE public.job (id int, name text, state text); CREATE TABLE public.version (version int)")

    def sources(arguments=None, **settings):
        return [finding["source"] for finding in lab.call("diagnose", arguments, **settings)["findings"]]

    assert sources() == ["new_one", "old"]
    assert sources({"source": "old"}) == sources(schema="OLD") == sources(ignore_schemas="new_one") == ["old"]
    with pytest.raises(NotFoundError, match='nearest is "old"'):
        sources({"source": "olde"})


def test_a_migration_and_a_lost_schema_are_noticed_without_a_restart(lab):
    lab.start("11.1.2").kill()
    lab.start(schema="other").kill()

    async def watch():
        async with Doctor(load_settings(lab.environment())) as doctor:

            async def dialect():
                return (await find_tool("server_info").call(Context(doctor), {"source": "pgboss"})).sources[0].dialect

            assert await dialect() == "pg-boss 11"
            lab.start().kill()
            assert await dialect() == "pg-boss 12 with schedule tracking"
            lab.sql("DROP SCHEMA other CASCADE")
            return await find_tool("diagnose").call(Context(doctor), {})

    report = asyncio.run(watch())
    assert (report.status, [(each.rule, each.source) for each in report.findings]) == (
        "warning",
        [("source-removed", "other")],
    )


def test_a_dropped_schema_is_a_finding_that_can_be_silenced_and_ends_after_a_day(lab, tmp_path):
    lab.start().kill()
    lab.start(schema="old").kill()
    config = tmp_path / "config.toml"
    config.write_text('[[silences]]\nrule = "source-removed"\nsource = "old"\nuntil = 2999-01-01\nreason = "Moved."')

    async def watch():
        async with Doctor(load_settings(lab.environment())) as doctor:

            async def call(name, **arguments):
                return await find_tool(name).call(Context(doctor), arguments)

            await call("diagnose")
            lab.sql("DROP SCHEMA old CASCADE")
            first, again = await call("diagnose"), await call("diagnose", source="old")
            assert (first.status, first.complete, first.findings[0].since) == ("warning", True, again.findings[0].since)
            assert lab.connect(lab.url).execute(first.findings[0].verify).fetchall() == [{"tables": []}]
            assert (await call("queue_overview")).complete
            samples = samples_of(await doctor.examine(timedelta(hours=24)))
            assert (catalog.FINDINGS, ("old", "retry-storm", "critical"), 0) in samples

            doctor.reconfigure(load_settings(lab.environment(config=config)))
            silenced = await call("diagnose")
            assert (silenced.status, silenced.findings[0].silenced.reason) == ("healthy", "Moved.")

            seen = doctor.databases[0].seen
            seen["old"] = replace(seen["old"], missing_since=seen["old"].missing_since - timedelta(days=1))
            assert ((await call("diagnose")).findings, list(seen)) == ([], ["pgboss"])

    asyncio.run(watch())


def test_dropping_the_only_queue_schema_is_that_finding_too(lab):
    lab.start().kill()

    async def watch():
        async with Doctor(load_settings(lab.environment())) as doctor:
            await find_tool("diagnose").call(Context(doctor), {})
            lab.sql("DROP SCHEMA pgboss CASCADE")
            with pytest.raises(ReadError, match="No job queue"):
                await find_tool("queue_overview").call(Context(doctor), {})
            return await find_tool("diagnose").call(Context(doctor), {})

    report = asyncio.run(watch())
    assert (report.status, report.complete, report.findings[0].rule) == ("warning", True, "source-removed")


def test_tables_can_be_recognised_by_a_pattern_of_names_and_by_the_types_of_their_columns(lab):
    for table in ("q_mail (body jsonb)", "q_pdf (body text[])", "qxmail (body text)", "meta (name text)", "other ()"):
        lab.sql(f"CREATE TABLE {table}")
    statement = catalog_query(["q_*", "meta"])
    row = RawCursor(lab.connect()).execute(statement.text.encode(), statement.params).fetchone()
    schema = parse_catalog(row | {"refused": {}}).schemas["public"]
    assert sorted(schema.tables) == ["meta", "q_mail", "q_pdf"]
    types = {name: table.types["body"] for name, table in schema.tables_named(["q_*"]).items()}
    assert types == {"q_mail": "jsonb", "q_pdf": "text[]"}
