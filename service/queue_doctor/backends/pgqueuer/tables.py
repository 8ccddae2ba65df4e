"""The tables of one installation of PgQueuer, which share a prefix."""

from dataclasses import dataclass

from queue_doctor.backends.layout import SchemaLayout

JOBS, LOG, SCHEDULES = "pgqueuer", "pgqueuer_log", "pgqueuer_schedules"


@dataclass(frozen=True)
class Tables:
    layout: SchemaLayout
    prefix: str

    @property
    def jobs(self) -> str:
        return self.layout.name_of(self.prefix + JOBS)

    @property
    def log(self) -> str:
        return self.layout.name_of(self.prefix + LOG)

    @property
    def schedules(self) -> str:
        return self.layout.name_of(self.prefix + SCHEDULES)

    @property
    def log_pages(self) -> int:
        return self.layout.schema.tables[self.prefix + LOG].pages

    @property
    def is_current(self) -> bool:
        """Release 1.0 brought retries, held jobs, and a heartbeat for every job."""
        return self.jobs_have("attempts")

    def jobs_have(self, column: str) -> bool:
        return self.layout.has(self.prefix + JOBS, column)

    def can_read(self, table: str) -> bool:
        return self.layout.can_read(self.prefix + table, "entrypoint")
