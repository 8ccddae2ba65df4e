"""pg-boss's layouts. They are told apart by their columns; the version number is only reported."""

from queue_doctor.backends.layout import SchemaLayout

VERIFIED_VERSIONS = {24: "10.4.2", 26: "11.1.2", 37: "12.27.0", 48: "12.40.0"}
INTERNAL_PREFIX = "__pgboss__"
FIRINGS_QUEUE = "__pgboss__send-it"
"""A scheduled job carries no mark. The only record of a firing is a row in this queue."""
SHARED_TABLE = "job_common"
"""The partition for every queue that has none of its own."""
HELPFUL_INDEX = "job_common_queue_doctor"
PAGES_PER_SECOND = 70_000
"""What a scan of the job table is trusted to read, with room for a busy server."""
# Each layout is named after the first of these columns that it has.
_DIALECTS = (
    ("schedule", "sent_on", "pg-boss 12 with schedule tracking"),
    ("job", "heartbeat_on", "pg-boss 12 with heartbeats"),
    ("job", "expire_seconds", "pg-boss 11"),
    ("job", "expire_in", "pg-boss 10"),
)
ARCHIVED_COLUMNS = (
    "id name state data output priority retry_limit retry_count expire_in singleton_key singleton_on start_after "
    "created_on started_on completed_on keep_until dead_letter"
)
"""Those that are read from both `job` and `archive`."""


class Layout(SchemaLayout):
    @property
    def dialect(self) -> str:
        return next(name for table, column, name in _DIALECTS if self.schema.has(table, column))

    @property
    def has_archive(self) -> bool:
        """Whether this is pg-boss 10, which moves finished jobs out of `job`."""
        return self.schema.has("job", "expire_in") and not self.schema.has("job", "expire_seconds")

    @property
    def job_tables(self) -> list[str]:
        return ["job", "archive"] if self.has_archive else ["job"]

    def all_jobs(self, sample: str = "") -> str:
        """A FROM item, called `job`, with the jobs of both tables. In `job`, `archived_on` is infinity.

        Neither half has a WHERE of its own, so that the planner can probe their indexes, or leave one out.
        """
        jobs = self.name_of("job")
        if not self.has_archive:
            return f"{jobs} AS job{sample}"
        columns = ARCHIVED_COLUMNS.replace(" ", ",")
        return (
            f"(SELECT {columns}, false AS is_archived, 'infinity'::timestamptz AS archived_on FROM {jobs}{sample}\n"
            f"  UNION ALL SELECT {columns}, true, archived_on FROM {self.name_of('archive')}{sample}) AS job"
        )

    @property
    def expiry_seconds(self) -> str:
        """The SQL for a job's expiry."""
        return "date_part('epoch', expire_in)::int8" if self.has_archive else "expire_seconds"

    @property
    def partition_name(self) -> str:
        """The SQL for the name of a queue's table."""
        return self.optional("queue", "partition_name" if self.has_archive else "table_name", "text")

    @property
    def schedule_key(self) -> str:
        """The SQL for a schedule's key. In 10 a queue has one schedule, and no key."""
        return "''::text" if self.has_archive else "key"

    @property
    def has_heartbeats(self) -> bool:
        return self.schema.has("job", "heartbeat_on") and self.schema.has("job", "heartbeat_seconds")

    @property
    def tracks_schedules(self) -> bool:
        return self.schema.has("schedule", "sent_on")

    @property
    def has_flows(self) -> bool:
        return self.schema.has("job", "blocked") and self.schema.has("job_dependency", "parent_id")

    @property
    def links_dead_letters(self) -> bool:
        """Whether a dead letter names the job that it is a copy of."""
        return self.schema.has("job", "source_id")

    @property
    def can_pause(self) -> bool:
        return self.schema.has("queue", "paused_on")

    @property
    def has_history_indexes(self) -> bool:
        """The indexes of finished jobs came in the same migration as this column."""
        return self.schema.has("queue", "retained_count")

    @property
    def has_live_index(self) -> bool:
        """Whether the unfinished and failed jobs can be found without a scan."""
        shared = self.schema.tables.get(SHARED_TABLE)
        return self.has_history_indexes or (shared is not None and HELPFUL_INDEX in shared.indexes)

    @property
    def unindexed_pages(self) -> int:
        """How much must be scanned to find them."""
        if self.has_history_indexes:
            return 0
        return self.schema.tables["job"].pages - (self.schema.tables[SHARED_TABLE].pages if self.has_live_index else 0)

    @property
    def fetches_around_held_keys(self) -> bool:
        return self.schema.has("version", "reindex_on")
