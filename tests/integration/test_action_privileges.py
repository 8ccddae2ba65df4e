"""A dry run fails wherever the real action would fail for a missing grant.

Each action is really done by a role that has only the privileges listed for it, so the lack of no other can stop it.
Before that, each of those is revoked in turn, and the check that every call starts with must name it.
"""

import pytest

from queue_doctor.backends.bullmq import BullMq
from queue_doctor.backends.cortex import Cortex
from queue_doctor.backends.graphile import Graphile
from queue_doctor.backends.pgboss import PgBoss
from queue_doctor.model.changes import Action
from queue_doctor.model.errors import WriteError
from tests.support.acting import refused
from tests.support.lab import LATEST
from tests.support.writer import Writer
from tests.systems import bullmq, cortex, graphile


def test_pgboss(each_lab):
    lab = each_lab
    boss = lab.start()
    failed = boss.fail_jobs("mail", 3)
    lab.backdate("mail", "1 hour")
    later = boss.send("mail", {}, {"startAfter": 3600})
    boss.schedule("mail", "0 0 * * *", {}, {"key": "nightly"})
    boss.schedule("mail", "0 1 * * *", {}, {"key": "kept"})
    boss.subscribe("signed-up", "mail")
    writer = Writer(lab, PgBoss(), "version")
    writer.does(Action.RETRY, "retry_jobs", "mail", jobIds=failed[:1])
    writer.does(Action.PROMOTE, "promote_jobs", "mail", jobIds=[later])
    writer.does(Action.CANCEL, "cancel_job", "mail", jobId=later)
    writer.does(Action.REMOVE, "remove_jobs", "mail", jobIds=[later])
    writer.does(Action.CLEAN, "clean_queue", "mail", status="failed")
    writer.does(Action.ADD, "add_job", "mail")
    writer.does(Action.UNSCHEDULE, "remove_job_scheduler", "mail", schedulerId="nightly")
    for tool in ("pause_queue", "resume_queue") if lab.version == LATEST else ():
        writer.does(Action.PAUSE, tool, "mail")
    writer.does(Action.OBLITERATE, "obliterate_queue", "mail")


def test_bullmq(lab):
    bull = bullmq.install(lab, bullmq.VERSIONS[-1], "bullmq")
    for name, options in (("retried", {"failParentOnFailure": True}), ("removed", {})):
        child = {"name": "step", "queueName": "mail", "opts": {"jobId": name, **options}}
        bull.add_flow({"name": "whole", "queueName": "parents", "children": [child]})
    bull.add("mail")
    bull.work("mail", 3, "throw new Error('boom')")
    bull.backdate("mail", bullmq.HOUR)
    [later] = bull.add("mail", delay=bullmq.HOUR, deduplication={"id": "once"})
    bull.on("mail", "queue.upsertJobScheduler('nightly', { pattern: '0 0 1 1 *' }).then(() => null)")
    writer = Writer(lab, BullMq(), "migration")

    def does(*call, **arguments):
        # The next event is then one of those that trim the older ones.
        lab.sql("SELECT setval('bullmq.event_seq', (nextval('bullmq.event_seq') / 256 + 100) * 256 - 1)")
        return writer.does(*call, **arguments)

    does(Action.RETRY, "retry_jobs", "mail", jobIds=["retried"])
    does(Action.PROMOTE, "promote_jobs", "mail", jobIds=[later])
    assert does(Action.REMOVE, "remove_jobs", "mail", jobIds=["removed", later])["releasedParents"]
    does(Action.CLEAN, "clean_queue", "mail", status="failed")
    does(Action.ADD, "add_job", "mail")
    does(Action.UNSCHEDULE, "remove_job_scheduler", "mail", schedulerId="nightly")
    does(Action.PAUSE, "pause_queue", "mail")
    does(Action.PAUSE, "resume_queue", "mail")
    does(Action.OBLITERATE, "obliterate_queue", "parents", force=True)

    # The library's functions go another way for a role that owns the queue's id sequence.
    [row] = lab.sql("SELECT bullmq.job_id_seq_name('mail') AS name")
    lab.sql(f"ALTER SEQUENCE bullmq.{row['name']} OWNER TO {writer.role}")
    does(Action.OBLITERATE, "obliterate_queue", "mail", force=True)
    bull.add("mail")
    lab.sql(f"GRANT USAGE ON SEQUENCE bullmq.{row['name']} TO PUBLIC")
    assert does(Action.ADD, "add_job", "mail")["jobId"] == "2"


@pytest.mark.parametrize("version", [graphile.VERSIONS[0], graphile.VERSIONS[-1]])
def test_graphile(lab, version):
    worker = graphile.install(lab, version, graphile.SCHEMA)
    failed = worker.fail("mail", 3)
    worker.backdate("mail", "2h")
    later = worker.js("return (await utils.addJob('mail', {}, { runAt: new Date(Date.now() + 3600_000) })).id")
    writer = Writer(lab, Graphile(), "migrations")
    writer.does(Action.RETRY, "retry_jobs", "mail", jobIds=failed[:1])
    writer.does(Action.PROMOTE, "promote_jobs", "mail", jobIds=[later])
    writer.does(Action.CANCEL, "cancel_job", "mail", jobId=later)
    writer.does(Action.REMOVE, "remove_jobs", "mail", jobIds=[later])
    writer.does(Action.CLEAN, "clean_queue", "mail", status="failed")
    writer.does(Action.ADD, "add_job", "mail")
    writer.does(Action.OBLITERATE, "obliterate_queue", "mail")


def test_cortex(lab):
    bus = cortex.install(lab, "fixture", "bus")
    dead = bus.dead_letter("mail", "boom", 4)
    bus.backdate(dead, "1 hour")
    writer = Writer(lab, Cortex())
    writer.does(Action.RETRY, "retry_jobs", "mail", jobIds=dead[:1])
    writer.does(Action.ARCHIVE, "archive_jobs", "mail", jobIds=dead[1:2])
    writer.does(Action.REMOVE, "remove_jobs", "mail", jobIds=dead[1:3])
    writer.does(Action.CLEAN, "clean_queue", "mail", status="failed")
    writer.does(Action.ADD, "add_job", "mail")
    writer.does(Action.OBLITERATE, "obliterate_queue", "mail")


def test_an_action_needs_a_policy_for_each_thing_that_it_does_and_for_no_other(lab):
    [dead] = cortex.install(lab, "fixture", "bus").dead_letter("mail", "boom")
    lab.allow_writes("bus", Cortex())
    lab.sql("ALTER TABLE bus.messages ENABLE ROW LEVEL SECURITY")
    lab.sql("CREATE POLICY r ON bus.messages FOR SELECT USING (true)")
    lab.sql("CREATE POLICY w ON bus.messages FOR UPDATE USING (true) WITH CHECK (false)")
    refused(lab, "In messages, row-level security", "add_job", queue="mail")
    refused(lab, "In messages, row-level security", "retry_jobs", queue="mail", jobIds=[dead])
    lab.sql("CREATE POLICY a ON bus.messages FOR INSERT WITH CHECK (true)")
    lab.sql("ALTER POLICY w ON bus.messages WITH CHECK (true)")
    assert lab.act("add_job", queue="mail")["count"] == lab.act("retry_jobs", queue="mail", jobIds=[dead])["count"] == 1
    refused(lab, "In messages, row-level security", "remove_jobs", queue="mail", jobIds=[dead])


def test_the_schema_and_the_functions_of_postgresql_itself_are_checked_too(lab):
    lab.start().createQueue("mail")
    writer = Writer(lab, PgBoss())
    lab.sql("REVOKE EXECUTE ON FUNCTION pg_advisory_xact_lock(bigint) FROM PUBLIC")
    refused(lab, "lacks EXECUTE on pg_catalog.pg_advisory_xact_lock", "obliterate_queue", queue="mail")
    lab.sql(f"REVOKE USAGE ON SCHEMA pgboss FROM {writer.role}")
    with pytest.raises(WriteError, match="lacks USAGE on the schema"):
        writer.check(Action.ADD)
