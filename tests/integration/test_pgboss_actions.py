"""Each action is held against pg-boss's own call on a twin queue, as the role that `grants --write` makes."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import cache

import pytest

from queue_doctor.actions import on_jobs
from queue_doctor.backends.pgboss import obliterate
from queue_doctor.model.errors import NotFoundError, RefusedError, UnsupportedError
from tests.support.acting import rehearsed
from tests.support.lab import LATEST, SUPPORTED, eventually
from tests.support.servers import fresh_lab

OLDEST = SUPPORTED[0]
LATEST_ONLY = pytest.mark.parametrize("site", [LATEST], indirect=True)
FROM_12 = pytest.mark.parametrize("site", SUPPORTED[1:], indirect=True)
PARTITIONED_OR_NOT = pytest.mark.parametrize("partition", [False, True], ids=["shared", "partitioned"])


class Site:
    def __init__(self, lab):
        self.lab, self.version, self.sql = lab, lab.version, lab.sql
        self.boss = lab.start(useListenNotify=True)
        lab.allow_writes()

    def queue(self, **options):
        name = f"q{secrets.token_hex(4)}"
        self.boss.createQueue(name, {"retryLimit": 0, **options})
        return name

    def twins(self, **options):
        return self.queue(**options), self.queue(**options)

    def fail(self, queue, **options):
        job = self.boss.send(queue, {}, options)
        assert [each["id"] for each in self.boss.fetch(queue)] == [job]
        self.boss.fail(queue, job, {"message": "boom"})
        return job

    def fail_many(self, queue, count):
        self.boss.insert(queue, [{"data": {}}] * count)
        ids = [job["id"] for job in self.boss.fetch(queue, {"batchSize": count})]
        self.boss.fail(queue, ids, {"message": "boom"})
        self.lab.backdate(queue, "1 hour")
        return ids

    def contents(self):
        """But for the two tables in which the live pg-boss records its own timers."""
        return self.lab.contents() | {"pgboss.instance": None, "pgboss.version": None}

    def act(self, tool, queue, **arguments):
        """Every call is rehearsed first, and must then do as it said."""
        before = self.contents()
        rehearsal = self.lab.act(tool, queue=queue, dryRun=True, **arguments)
        assert self.contents() == before
        result = self.lab.act(tool, queue=queue, **arguments)
        for field in rehearsal.keys() - {"summary", "dryRun", "confirmWith"}:
            assert result[field] == rehearsal[field], field
        return result

    def rows(self, queue, table="job", without=()):
        """Without ids, and with times in whole hours from now."""

        def plain(column, value):
            if column in ("id", "name", "table_name", *without):
                return None
            return round((value - datetime.now(UTC)) / timedelta(hours=1)) if isinstance(value, datetime) else value

        rows = self.sql(f"SELECT * FROM pgboss.{table} WHERE name = %s", queue)
        return sorted(({column: plain(column, value) for column, value in row.items()} for row in rows), key=str)

    def work(self, queue, handler="", **options):
        settings = json.dumps({"pollingIntervalSeconds": 0.5, **options})
        self.boss.js(f"await boss.work('{queue}', {settings}, async jobs => {{ {handler} }})")

    def completes(self, queue, count):
        self.work(queue, batchSize=10)
        eventually(lambda: self.lab.count(queue, "completed") == count)
        self.boss.offWork(queue)

    def flow(self, awaited, waiting):
        jobs = [{"ref": "a", "name": awaited}, {"ref": "b", "name": waiting, "dependsOn": ["a"]}]
        ids = self.boss.flow(jobs)
        return ids["a"], ids["b"]


@pytest.fixture(scope="module")
def sites(server_url, node):
    with ExitStack() as stack:
        yield cache(lambda version: Site(stack.enter_context(fresh_lab(server_url, node, version))))


@pytest.fixture(params=SUPPORTED)
def site(request, sites):
    return sites(request.param)


@PARTITIONED_OR_NOT
def test_retry_is_the_librarys(site, partition):
    dead = site.queue()
    ours, theirs = site.twins(partition=partition, deadLetter=dead)
    result = site.act("retry_job", ours, jobId=site.fail(ours))
    site.boss.retry(theirs, site.fail(theirs))
    without = ["completed_on"] if site.version == OLDEST else []
    assert site.rows(ours, without=without) == site.rows(theirs, without=without)
    assert "dead-letter" in result["notes"][0]
    assert site.lab.count(dead, "created") == 2
    site.completes(ours, 1)


def test_an_old_job_that_is_retried_outlives_maintenance(site):
    ours, theirs = site.twins()
    jobs = {queue: site.fail(queue) for queue in (ours, theirs)}
    for queue in jobs:
        site.lab.backdate(queue, "20 days")
        site.sql("UPDATE pgboss.job SET keep_until = keep_until - interval '20 days' WHERE name = %s", queue)
    site.act("retry_job", ours, jobId=jobs[ours])
    site.boss.retry(theirs, jobs[theirs])
    for queue in jobs:
        site.boss.supervise(queue)
    assert site.lab.count(ours, "retry") == 1
    assert site.rows(theirs) == (site.rows(ours) if site.version == LATEST else [])


@pytest.mark.parametrize("policy", ["stately", "exclusive"])
def test_retry_keeps_to_the_policy(site, policy):
    queue = site.queue(policy=policy)
    first, second, other = (site.fail(queue, singletonKey=key) for key in "aab")
    result = site.act("retry_jobs", queue, jobIds=[first, second, other])
    assert result["succeeded"] == [first, other]
    assert "policy" in site.act("retry_jobs", queue, jobIds=[second])["errors"][0]["error"]


@PARTITIONED_OR_NOT
def test_cancel_and_remove_are_the_librarys(site, partition):
    ours, theirs = site.twins(partition=partition)
    for queue in (ours, theirs):
        failed, running = site.fail(queue), site.boss.send(queue, {"n": 1})
        site.boss.fetch(queue)
        cancelled, removed, _ = (site.boss.send(queue, {"n": n}) for n in (2, 3, 4))
        if queue == theirs:
            site.boss.deleteJob(queue, [failed, removed])
            site.boss.cancel(queue, [running, cancelled])
            continue
        result = site.act("remove_jobs", queue, jobIds=[failed, running, removed.upper(), "17", "x'y"])
        assert (result["succeeded"], result["notFound"]) == ([failed, removed.upper()], ["17", "x'y"])
        assert [error["jobId"] for error in result["errors"]] == [running]
        assert "not stopped" in site.act("cancel_job", queue, jobId=running)["notes"][0]
        site.act("cancel_job", queue, jobId=cancelled)
        for tool in ("cancel_job", "retry_job", "promote_job"):
            with pytest.raises(RefusedError, match="cancelled"):
                site.lab.act(tool, queue=queue, jobId=cancelled)
    assert site.rows(ours) == site.rows(theirs)
    site.completes(ours, 1)


@PARTITIONED_OR_NOT
def test_add_and_promote_are_the_librarys(site, partition):
    options = {"retryDelay": 7, "retryBackoff": True, "retryDelayMax": 99, "expireInSeconds": 77}
    ours, theirs = site.twins(partition=partition, deadLetter=site.queue(), heartbeatSeconds=30, **options)
    added = site.act("add_job", ours, name="x", data={"a": "é"}, opts={"delay": 7200_000, "priority": 5, "attempts": 3})
    twin = site.boss.send(theirs, {"a": "é"}, {"startAfter": 7200, "priority": -5, "retryLimit": 2})
    site.act("add_job", ours)
    site.boss.send(theirs, {})
    assert "ignored" in added["notes"][0]
    assert site.rows(ours) == site.rows(theirs)
    site.act("promote_job", ours, jobId=added["jobId"])
    if site.version != OLDEST:
        site.boss.js(f"await boss.update('{theirs}', undefined, {{ id: '{twin}', startAfter: new Date() }})")
        assert site.rows(ours) == site.rows(theirs)
    site.completes(ours, 2)


def test_a_job_that_the_policy_discards_counts_as_none(site):
    for policy in ("short", "stately", "exclusive", "singleton"):
        queue = site.queue(policy=policy)
        site.boss.send(queue, {})
        is_kept = site.boss.send(queue, {}) is not None
        result = site.act("add_job", queue)
        assert (result["count"], len(result["notes"])) == (is_kept, not is_kept)
    if site.version != OLDEST:
        with pytest.raises(RefusedError, match="singletonKey"):
            site.lab.act("add_job", queue=site.queue(policy="key_strict_fifo"))


@FROM_12
def test_an_idle_worker_is_woken(site):
    queue = site.queue(notify=True)
    delayed = site.boss.send(queue, {}, {"startAfter": 3600})
    site.work(queue, pollingIntervalSeconds=60, notifyPollingIntervalSeconds=60)

    def wakes(count, tool, **arguments):
        site.boss.js("await sleep(200)")
        assert site.lab.count(queue, "completed") == count - 1
        site.lab.act(tool, queue=queue, **arguments)
        eventually(lambda: site.lab.count(queue, "completed") == count, seconds=10)

    wakes(1, "add_job")
    wakes(2, "promote_job", jobId=delayed)
    if site.version == LATEST:
        site.lab.act("pause_queue", queue=queue)
        site.boss.send(queue, {})
        wakes(3, "resume_queue")
    site.boss.offWork(queue)


def test_pause_and_resume_are_the_librarys(site):
    ours, theirs = site.twins()
    if site.version != LATEST:
        with pytest.raises(UnsupportedError, match="Stop its workers"):
            site.lab.act("pause_queue", queue=ours)
        return
    for tool, call in (("pause_queue", site.boss.pauseQueue), ("resume_queue", site.boss.resumeQueue)):
        assert [site.act(tool, ours)["count"] for _ in range(2)] == [1, 0]
        call(theirs)
        assert site.rows(ours, "queue") == site.rows(theirs, "queue")


def test_unschedule_is_the_librarys(site):
    ours, theirs = site.twins()
    for queue in (ours, theirs):
        site.boss.schedule(queue, "0 3 * * *")
        site.boss.schedule(queue, "0 4 * * *", {}, {"key": "kept"})
    site.act("remove_job_scheduler", ours, schedulerId="")
    site.boss.unschedule(theirs)
    assert site.rows(ours, "schedule") == site.rows(theirs, "schedule") != []
    with pytest.raises(NotFoundError):
        site.lab.act("remove_job_scheduler", queue=ours, schedulerId="")


@PARTITIONED_OR_NOT
def test_obliterate_is_the_librarys(site, partition, monkeypatch):
    monkeypatch.setattr(obliterate, "DELETION_BATCH", 2)
    ours, theirs = site.twins(partition=partition)
    for queue in (ours, theirs):
        site.fail_many(queue, 4)
        site.boss.send(queue, {})
        site.boss.fetch(queue)
        site.boss.schedule(queue, "0 3 * * *")
        site.boss.subscribe("event", queue)
    table = site.boss.getQueue(ours)["table"]
    if partition:
        with pytest.raises(RefusedError, match="owner"):
            site.lab.act("obliterate_queue", queue=ours, force=True)
        site.sql(f"ALTER TABLE pgboss.{table} OWNER TO {site.lab.role}_writer")
    with pytest.raises(RefusedError, match="1 active job"):
        site.lab.act("obliterate_queue", queue=ours)
    assert site.act("obliterate_queue", ours, force=True)["count"] == 5
    site.boss.deleteQueue(theirs)
    contents = site.lab.contents()
    assert ours not in str(contents)
    assert theirs not in str(contents)
    assert (f"pgboss.{table}" in contents) != partition
    site.boss.createQueue(ours, {"partition": partition})
    site.boss.send(ours, {})
    site.completes(ours, 1)


def test_a_dead_letter_queue_in_use_keeps_its_jobs(site):
    dead = site.queue()
    site.fail(site.queue(deadLetter=dead))
    with pytest.raises(RefusedError, match="dead-letter"):
        site.lab.act("obliterate_queue", queue=dead, force=True)
    assert site.lab.count(dead, "created") == 1


@FROM_12
def test_a_job_that_others_wait_for_is_kept(site):
    first, second = site.twins()
    awaited, waiting = site.flow(first, second)
    site.boss.fetch(first)
    site.boss.fail(first, awaited)
    site.lab.backdate(first, "1 hour")
    assert "stay blocked" in site.act("clean_queue", first, status="failed")["errors"][0]["error"]
    with pytest.raises(RefusedError, match="stay blocked"):
        site.lab.act("obliterate_queue", queue=first)
    site.act("retry_job", first, jobId=awaited)
    site.completes(first, 1)
    assert "yet to release" in site.act("remove_jobs", first, jobIds=[awaited])["errors"][0]["error"]
    site.boss.resolveFlow()
    site.act("remove_job", first, jobId=awaited)
    assert [job["id"] for job in site.boss.fetch(second)] == [waiting]


@PARTITIONED_OR_NOT
def test_sweeps_go_through_every_batch(site, partition, monkeypatch):
    monkeypatch.setattr(on_jobs, "BATCH", 4)
    ours, theirs = site.twins(partition=partition)
    _, ids = site.fail_many(ours, 10), site.fail_many(theirs, 10)
    site.fail(ours), site.fail(theirs)
    assert site.act("clean_queue", ours, status="failed")["count"] == 10
    site.boss.deleteJob(theirs, ids)
    assert site.rows(ours) == site.rows(theirs)
    site.fail_many(ours, 9)
    assert site.act("retry_all_failed", ours, reasonFilter="other", force=True)["count"] == 0
    assert site.act("retry_all_failed", ours, reasonFilter="BOOM", force=True)["count"] == 10


@LATEST_ONLY
def test_deleting_lowers_the_cached_counts(site):
    ours, theirs = site.twins()
    for queue in (ours, theirs):
        job = site.boss.send(queue, {})
        site.boss.cancel(queue, job)
        site.sql(
            "UPDATE pgboss.queue SET (retained_count, total_count, retained_on) = (1, 1, now()) WHERE name = %s", queue
        )
        site.act("remove_job", queue, jobId=job) if queue == ours else site.boss.deleteJob(queue, job)
    assert site.rows(ours, "queue") == site.rows(theirs, "queue")
    assert site.rows(ours, "queue")[0]["retained_count"] == 0


def test_rival_calls_and_a_live_worker_run_each_job_once(site, monkeypatch):
    monkeypatch.setattr(on_jobs, "BATCH", 20)
    queue = site.queue()
    site.fail_many(queue, 200)
    site.boss.js("globalThis.runs = []")
    site.work(queue, "runs.push(...jobs.map(job => job.id))", batchSize=100)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: site.lab.act("retry_all_failed", queue=queue, force=True), range(2)))
    assert sum(result["count"] for result in results) == 200
    eventually(lambda: site.lab.count(queue, "completed") == 200)
    site.boss.offWork(queue)
    assert site.boss.js("return [runs.length, new Set(runs).size]") == [200, 200]
    assert site.sql("SELECT DISTINCT retry_limit FROM pgboss.job WHERE name = %s", queue) == [{"retry_limit": 1}]
    site.boss.deleteQueue(queue)


def test_a_sweep_reads_each_job_a_few_times_only(each_lab):
    each_lab.start().js("await boss.createQueue('big'); await boss.createQueue('other')")
    each_lab.allow_writes()
    # On a smaller table with no statistics, PostgreSQL 18 finds it as cheap to read the queue for each batch.
    each_lab.sql("""
        INSERT INTO pgboss.job (name, state, completed_on)
        SELECT CASE WHEN n <= 8000 THEN 'big' ELSE 'other' END, 'failed', now() - interval '1h'
        FROM generate_series(1, 30000) AS n""")
    assert each_lab.act("clean_queue", queue="big", status="failed")["count"] == 8000
    text = (
        "SELECT n_tup_del, seq_tup_read + idx_tup_fetch AS read FROM pg_stat_user_tables WHERE relname = 'job_common'"
    )
    eventually(lambda: each_lab.sql(text)[0]["n_tup_del"] == 8000)
    assert each_lab.sql(text)[0]["read"] < 5 * 8000


def test_the_calls_that_findings_name_work_as_given(each_lab):
    boss = each_lab.start()
    each_lab.allow_writes()
    boss.fail_jobs("mail", 30, "new Error('connect ECONNREFUSED 127.0.0.1:25')")
    boss.createQueue("sync")
    boss.schedule("sync", "0 3 * * *")
    each_lab.sql("UPDATE pgboss.schedule SET cron = '61 3 * * *'")
    report = each_lab.act("diagnose")
    calls = [step["tool"] for finding in report["findings"] for step in finding["recovery"] if step.get("tool")]
    assert {"retry_all_failed", "remove_job_scheduler"} <= {call["name"] for call in calls}
    for call in calls:
        assert each_lab.act(call["name"], **call["arguments"])["count"] > 0, call
    boss.schedule("sync", "1 3 * * *")
    [late] = [call for call in calls if call["name"] == "remove_job_scheduler"]
    with pytest.raises(RefusedError, match="another timetable"):
        each_lab.act(late["name"], **late["arguments"])


def test_released_jobs_and_their_letters_are_as_the_printed_script_leaves_them(each_lab):
    lab, boss = each_lab, each_lab.start()
    for queue in ("script", "action"):
        boss.createQueue(f"{queue}-letters", {"retryLimit": 7, "expireInSeconds": 70})
        boss.createQueue(queue, {"policy": "stately", "deadLetter": f"{queue}-letters", "retryDelay": 7200})
        options = {"crowded": {"retryDelay": 0}, "delayed": {}, "last": {"retryLimit": 0, "priority": 3}}
        options["backed-off"] = {"retryBackoff": True, "retryDelayMax": 7200, "retryDelay": 7200}
        for key, own in options.items():
            boss.send(queue, {"key": key}, {"singletonKey": key, **own})
        assert len(boss.fetch(queue, {"batchSize": 4})) == 4
        rival = boss.send(queue, {"key": "rival"}, {"singletonKey": "crowded", "startAfter": 86_400})
        lab.sql("UPDATE pgboss.job SET state = 'retry' WHERE id = %s", rival)
        lab.backdate(queue, "2 hours")
    lab.allow_writes()

    def step_for(queue):
        [stuck] = lab.act("diagnose", queue=queue, rule="stuck-jobs")["findings"]
        return next(step for step in stuck["recovery"] if "code" in step)

    def rows(queue):
        text = """
            SELECT jsonb_object_agg(key, CASE
                WHEN value = 'null' THEN value
                WHEN key ~ '(_on|_until|_after)$'
                THEN to_jsonb(round(extract(epoch FROM (value#>>'{}')::timestamptz - now()) / 3600))
                WHEN key ~ '^(source_(root_)?)?id$' THEN 'true' ELSE replace(value::text, %s, '')::jsonb END) AS job
            FROM pgboss.job, jsonb_each(to_jsonb(job)) WHERE starts_with(name, %s) GROUP BY name, id, data
            ORDER BY name, data"""
        return lab.sql(text, queue, queue)

    call = step_for("action")["tool"]
    lab.run_script(step_for("script")["code"])
    assert [rehearsed(lab, call["name"], **call["arguments"])["count"] for _ in range(2)] == [4, 0]
    assert (rows("action"), lab.count("action-letters", "created")) == (rows("script"), 2)
