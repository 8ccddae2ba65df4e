"""GoodJob's tables. Migrations within a major version are optional, so any column that came later may be missing."""

from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.rails import IS_ALIVE_FOR, Clock

JOBS, EXECUTIONS, PROCESSES, SETTINGS = "good_jobs", "good_job_executions", "good_job_processes", "good_job_settings"
INTERRUPTED, RETRIED, DISCARDED = 0, 3, 5
"""Values of `error_event`."""
DISCARDED_BY_HAND = "GoodJob::Job::DiscardJobError"


class Tables(SchemaLayout):
    def clock(self, table: str) -> Clock:
        return Clock.of(self.schema, table)

    @property
    def live_processes(self) -> str:
        """A FROM and a WHERE."""
        return f"{self.name_of(PROCESSES)} WHERE updated_at > {self.clock(PROCESSES).now} - {IS_ALIVE_FOR}"

    @property
    def is_last_row(self) -> str:
        """More of a condition on a finished job. Version 3 could go on with a retry in a new row."""
        return " AND job.retried_good_job_id IS NULL" * self.has(JOBS, "retried_good_job_id")

    def assignments(self, table: str, **values: object) -> str:
        """For a SET, with only the columns that the table has."""
        return ", ".join(f"{column} = {value}" for column, value in values.items() if self.has(table, column))
