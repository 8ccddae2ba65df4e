"""The recovery commands and proofs in which pg-boss 10 differs from later versions."""

from collections.abc import Sequence

from queue_doctor.backends.declaration import long_before
from queue_doctor.backends.pgboss import expressions as job
from queue_doctor.backends.pgboss import remedies, schedules, statements
from queue_doctor.backends.pgboss.layout import FIRINGS_QUEUE, Layout
from queue_doctor.backends.pgboss.recoveries import DELETE_BATCH, KEEP_LONGER
from queue_doctor.backends.pgboss.scripts import run_sql, script
from queue_doctor.backends.reader.error_groups import has_error
from queue_doctor.backends.reader.fact import Installed
from queue_doctor.backends.reader.pasted import of_slice
from queue_doctor.db.sql import literal
from queue_doctor.model import remedies as do
from queue_doctor.model.remedies import Proof, Topic
from queue_doctor.model.report import Command

LEVERS = remedies.LEVERS | {
    do.Lever.SLOTS: "Call work() more times, or in more processes, if what the jobs call has room.",
    do.Lever.TIME_LIMIT: "Send the jobs with a lower expireInSeconds, and give the handler's calls a timeout.",
}
_COPIED = (
    "id, name, priority, data, retry_count, retry_delay, retry_backoff, start_after, started_on, singleton_key,\n"
    "  expire_in, created_on, output, policy"
)
_NOT_RETRY = (
    "Do not call boss.retry(): it does not see archived jobs, and one that it retries can be archived before it runs."
)


def commands_for(installed: Installed, remedy: do.Remedy) -> Sequence[Command]:
    layout = Layout(installed.schema)
    match remedy:
        case do.RetryFailed():
            return [Command(sql=_retry(installed, remedy), avoid=(_NOT_RETRY,))]
        case do.ParkJobs():
            step = (
                "Cancel these jobs. boss.resume() undoes it until they are archived, after 12 hours by default. Their "
                "payloads stay in the archive."
            )
            return [each.model_copy(update={"step": step}) for each in remedies.commands_for(installed, remedy)]
        case do.DeleteFailed(queue, before):
            return [
                _delete(layout, f"name = {literal(queue)} AND state = 'failed' AND completed_on < {literal(before)}")
            ]
        case do.DeleteLeftovers(queue, as_of):
            old = long_before(f"{literal(as_of)}::timestamptz")
            return [_delete(layout, f"name = {literal(queue)} AND state > 'active' AND completed_on < {old}", True)]
        case do.RestartSweep():
            return [_maintain(layout)]
        case do.Unschedule(queue, _, _, expression):
            unchanged = "" if expression is None else f"\nAND {schedules.cron(layout)} = {literal(expression)}"
            return [Command(sql=f"{statements.unschedule(layout, f'name = {literal(queue)}{unchanged}')};")]
    return remedies.commands_for(installed, remedy)


def _retry(installed: Installed, remedy: do.RetryFailed) -> str:
    """One statement for both tables. An archived job is moved back, and its row goes only if that succeeds."""
    layout, queue = Layout(installed.schema), literal(remedy.queue)
    jobs, archive, queues = map(layout.name_of, ("job", "archive", "queue"))
    is_it = f"name = {queue} AND state = 'failed'"
    which = (
        f"{is_it} AND completed_on >= {literal(remedy.start)} AND completed_on < {literal(remedy.end)}\n"
        f"AND {has_error(remedy.error, job.MESSAGE, job.LABELS)}{of_slice(installed.system, remedy)}\n"
        f"AND NOT (is_archived AND EXISTS (SELECT FROM {jobs} AS newer WHERE name = {queue} AND id = job.id))"
    )
    chosen, order = "id, is_archived", "completed_on"
    if remedy.policy in (None, "stately"):
        # A stately queue has room for one retry of each key.
        which += (
            f"\nAND {job.KEY} NOT IN (SELECT {job.KEY} FROM {jobs} AS rival\n"
            f"  WHERE name = {queue} AND policy = 'stately' AND state <= 'active')"
        )
        if remedy.policy:
            chosen, order = f"DISTINCT ON ({job.KEY}) {chosen}", f"{job.KEY}, {order}"
    return (
        f"WITH chosen AS (SELECT {chosen} FROM {layout.all_jobs()}\n"
        f"WHERE {which}\nORDER BY {order} LIMIT {remedy.batch}),\n"
        f"retried AS (UPDATE {jobs} SET state = 'retry', retry_limit = retry_limit + 1, completed_on = NULL,\n"
        f"  {KEEP_LONGER}\n  WHERE {is_it} AND id IN (SELECT id FROM chosen WHERE NOT is_archived)),\n"
        f"restored AS (INSERT INTO {jobs} ({_COPIED}, state, retry_limit, dead_letter, keep_until)\n"
        f"  SELECT {_COPIED}, 'retry', retry_limit + 1,\n"
        f"  (SELECT name FROM {queues} WHERE name = archive.dead_letter), now() + interval '14 days'\n"
        f"  FROM {archive} WHERE {is_it} AND id IN (SELECT id FROM chosen WHERE is_archived)\n"
        "  FOR UPDATE ON CONFLICT DO NOTHING RETURNING id)\n"
        f"DELETE FROM {archive} WHERE name = {queue} AND id IN (TABLE restored);"
    )


def _delete(layout: Layout, which: str, is_batched: bool = False) -> Command:
    def statement(table: str) -> str:
        batch = f"\nAND id IN (SELECT id FROM {table} WHERE {which} LIMIT {DELETE_BATCH})" if is_batched else ""
        return f"DELETE FROM {table}\nWHERE {which}{batch};"

    return Command(sql="\n".join(statement(layout.name_of(table)) for table in layout.job_tables))


def _maintain(layout: Layout) -> Command:
    # A retention of under an hour means that stale work should lapse. retry() leaves completed_on set.
    unrun = (
        f"UPDATE {layout.name_of('job')} SET completed_on = NULL, {KEEP_LONGER} WHERE state < 'active' "
        "AND (keep_until < now() + interval '1 day' AND keep_until >= created_on + interval '1 hour' "
        "OR completed_on IS NOT NULL)"
    )
    # maintain() does not record its pass.
    stamp = f"UPDATE {layout.name_of('version')} SET maintained_on = now()"
    step = (
        "Run a pass now, and then keep one process running with `supervise` on. If passes fail, this throws their "
        "error. It gives two more weeks to jobs that have not run, unless their retention of under an hour means them "
        "to lapse. Then it retries or fails expired jobs, and archives those that finished 12 hours ago. It deletes "
        "nothing. If the application sets archive options, add those to the script."
    )
    return Command(step=step, code=script(layout, f"{run_sql(unrun)}\nawait boss.maintain()\n{run_sql(stamp)}"))


def query_for(installed: Installed, proof: Proof) -> str | None:
    layout = Layout(installed.schema)
    versions = layout.name_of("version")
    match proof.topic:
        case Topic.SCHEDULES:
            return (
                f"SELECT name, cron, timezone, (SELECT max(singleton_on) FROM {layout.all_jobs()}\n"
                f"  WHERE name = '{FIRINGS_QUEUE}' AND singleton_key = s.name) AS last_fired_utc,\n"
                f"cron_on AS last_scheduler_pass FROM {layout.name_of('schedule')} s, {versions}"
                + (f" WHERE name = {literal(proof.queue)};" if proof.queue else ";")
            )
        case Topic.MAINTENANCE:
            return (
                f"SELECT max(maintained_on) AS last_supervised, (SELECT count(*) FROM {layout.name_of('job')}\n"
                f"  WHERE state = 'active' AND started_on + expire_in < now()) AS expired_jobs FROM {versions};"
            )
    return remedies.query_for(installed, proof)
