"""Holds the catalog against the version row. Indexes go by name, since printing one would wait for its table's lock."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from queue_doctor.backends.pgboss import expected_schema
from queue_doctor.backends.pgboss.layout import SHARED_TABLE, Layout
from queue_doctor.backends.reader.counts import Counted
from queue_doctor.backends.reader.fact import Answers, Ask, Fact, Question, no_read
from queue_doctor.backends.reader.queues import QueueRows
from queue_doctor.db.sql import Row, bound, epoch, time_of
from queue_doctor.model.failures import RawError
from queue_doctor.model.maintenance import Drift, Drifts
from queue_doctor.model.snapshot import Sections
from queue_doctor.text import prose
from queue_doctor.triage.fingerprint import READ_CHARACTERS

_MOST_TABLES = 5
_TABLE_NAME = re.compile(r"\w+", re.ASCII)


def _ask(question: Question) -> Ask:
    # The columns and the queues are read again here, so that a change cannot commit between them and the rest.
    layout, space = Layout(question.schema), question.layout.oid
    shape = f"""
        SELECT (SELECT max(version) FROM {layout.name_of("version")}) AS version,
               ARRAY(SELECT proname FROM pg_catalog.pg_proc WHERE pronamespace = {space}) AS functions,
               ARRAY(SELECT relname || '.' || attname
                     FROM pg_catalog.pg_class JOIN pg_catalog.pg_attribute ON attrelid = pg_class.oid
                     WHERE relnamespace = {space} AND NOT relispartition
                       AND relname || '.' || attname = ANY ({bound([*expected_schema.COLUMNS_SINCE])})) AS columns
    """
    tables = f"""
        SELECT relname AS name, ARRAY(
            SELECT substring(each.relname FROM '_(i[0-9]+)(?:_cc[a-z0-9]+)?$')
            FROM pg_catalog.pg_index JOIN pg_catalog.pg_class AS each ON each.oid = indexrelid
            WHERE indrelid = class.oid) AS indexes
        FROM pg_catalog.pg_class AS class WHERE relnamespace = {space} AND relkind IN ('r', 'p')
    """
    homes = f"SELECT DISTINCT {layout.partition_name} AS home, policy FROM {layout.name_of('queue')}"
    selects = {"shape": shape, "tables": tables, "homes": homes}
    if layout.can_read("bam", "status"):
        selects["migrations"] = f"""
            SELECT status, error IS NOT NULL AS has_failed, count(*) AS commands, min(name) AS name,
                   left(min(error), {READ_CHARACTERS}) AS error, {epoch("min(created_on)")} AS queued_at,
                   {epoch("max(greatest(started_on, completed_on))")} AS moved_at
            FROM {layout.name_of("bam")} GROUP BY 1, 2 ORDER BY 1, 2
        """
    return Ask(selects)


def _found(layout: Layout, rows: Answers) -> Iterator[Drift]:
    shape, migrations = rows["shape"][0], rows["migrations"]
    version = shape["version"]
    yield from _migrations(migrations)
    if version is None:
        effect = "pg-boss can neither migrate the schema nor claim a pass of its scheduler, so no schedule fires."
        yield Drift("version", "version", "the pg-boss version table is empty", effect)
    # A later version may have dropped or renamed anything.
    elif version <= expected_schema.NEWEST:
        if mismatches := list(_columns(version, set(shape["columns"]))):
            yield from mismatches
            return
        yield from _functions(version, set(shape["functions"]))
        is_known = "bam" not in layout.schema.tables or layout.can_read("bam", "status")
        is_settled = is_known and all(row["status"] == "completed" for row in migrations)
        indexes = {row["name"]: row["indexes"] for row in rows["tables"]}
        yield from list(_tables(layout, version, indexes, rows["homes"], is_settled))[:_MOST_TABLES]


def _with_stranded(question: Question, _answers: Answers) -> Sections:
    """A queue that is not listed may have been made since the queues were read."""
    homes = {name: row["table_id"] for name, row in question.found[QueueRows].by_name.items()}
    if not (
        astray := [
            row for row in question.found[Counted].waiting if homes.get(row["queue"]) not in (None, row["table_id"])
        ]
    ):
        return {}
    stranded = Drift(
        "stranded_jobs",
        "job",
        "some waiting jobs are not in the table that pg-boss has on record for their queue",
        "Workers fetch only from that table, so they never see these jobs. A migration or a restore that was done by "
        "hand leaves this behind.",
        since=min(time_of(row["first_at"]) for row in astray),
    )
    return {Drifts: Drifts([*question.found[Drifts].found, stranded])}


def _migrations(rows: list[Row]) -> Iterator[Drift]:
    unfinished = [row for row in rows if row["status"] != "completed"]
    effect = "The indexes that it builds are missing meanwhile, so queries are slower or a policy is not enforced."
    if failed := next((row for row in unfinished if row["status"] == "failed"), None):
        problem = f"the pg-boss background migration {prose.name(failed['name'])} has failed"
        error = RawError(failed["error"]) if failed["error"] else None
        yield Drift("migration_failed", "bam", problem, effect, since=time_of(failed["queued_at"]), error=error)
    elif unfinished:
        # They run one at a time, so a long line of them is healthy for as long as it moves.
        moves = [row["moved_at"] for row in rows if row["moved_at"]]
        since = time_of(max([min(row["queued_at"] for row in unfinished), *moves]))
        count = prose.plural(sum(row["commands"] for row in unfinished), "background migration")
        hint = "Only a process with `migrate` on runs them, and an old transaction can hold one up."
        problem = f"the pg-boss schema has {count} left, and no progress is being made"
        yield Drift("migration_pending", "bam", problem, f"{hint} {effect}", since=since)


def _columns(version: int, found: set[str]) -> Iterator[Drift]:
    since = expected_schema.COLUMNS_SINCE
    if missing := [name for name in since if since[name] <= version and name not in found]:
        problem = f"the pg-boss schema is marked as version {version}, but lacks {prose.listing(missing)}"
        effect = "Statements that name what is missing fail, and pg-boss sees no reason to migrate."
        stops_work = any(name.startswith("job.") for name in missing) or "queue.paused_on" in missing
        yield Drift("version", "behind its version", problem, effect, stops_work)
    elif early := [name for name in since if since[name] > version and name in found]:
        problem = f"the pg-boss schema is marked as version {version}, but already has {prose.listing(early)}"
        effect = "The next process to migrate it will repeat steps that are done, and may fail to start."
        yield Drift("version", "ahead of its version", problem, effect)


def _functions(version: int, found: set[str]) -> Iterator[Drift]:
    missing = [
        name for name, since in expected_schema.FUNCTIONS_SINCE.items() if since <= version and name not in found
    ]
    if missing:
        calls, stops_work = [f"{name}()" for name in missing], "job_now" in missing
        effect = "Every send and fetch fails." if stops_work else "Creating, deleting or migrating a queue will fail."
        yield Drift("missing", ", ".join(calls), f"the pg-boss schema lacks {prose.listing(calls)}", effect, stops_work)


def _tables(
    layout: Layout, version: int, found: Mapping[str, list[str]], homes: list[Row], is_settled: bool
) -> Iterator[Drift]:
    policies: dict[str, set[str | None]] = defaultdict(set)
    for row in homes:
        policies[row["home"] or ""].add(row["policy"])
    shared = {SHARED_TABLE} & found.keys()
    for table in sorted(filter(_TABLE_NAME.fullmatch, {*shared, *policies}), key=lambda name: (len(name), name)):
        if table not in found:
            effect = "Every send and fetch fails for the queues that pg-boss keeps in it."
            yield Drift("missing", f"table {table}", f"the pg-boss table {table} is missing", effect)
            continue
        missing = {
            expected_schema.index_name(layout, table, suffix): index
            for suffix, index in expected_schema.job_indexes(layout).items()
            if index.since <= version <= index.until
            and suffix not in found[table]
            and (table in shared or index.policy in (None, *policies[table]))
            and (is_settled or not index.is_built_in_background)
        }
        if missing:
            guarded = [index.guards for index in missing.values() if index.guards]
            effect = "Fetches and upkeep may scan the whole table, and slow down as it grows."
            if guarded:
                effect = f"Nothing enforces {prose.listing(guarded)}, so duplicates get in, or run side by side."
            kind = "indexes" if len(missing) > 1 else "unique index" if guarded else "index"
            yield Drift(
                "missing", ", ".join(missing), f"the pg-boss schema lacks the {kind} {prose.listing(missing)}", effect
            )


DRIFTS = Fact(
    "the schema's indexes and functions",
    [Drifts],
    _ask,
    lambda question, answers: {Drifts: Drifts(list(_found(Layout(question.schema), answers)))},
    calls=["pg_index", "pg_proc"],
)
STRANDED = Fact("the stranded jobs", [], no_read, _with_stranded, uses=[Drifts, Counted, QueueRows], improves=[Drifts])
