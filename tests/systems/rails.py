"""What the fixtures of Rails's queue systems share. No Ruby is run: they write the rows that the libraries would."""

import json
from pathlib import Path
from uuid import uuid4

from queue_doctor.db.sql import identifier
from tests.systems.driver import RATE_LIMIT, Driver

TASK = "ShopJob"


def active_job(task, queue, arguments, executions=0, exceptions=None):
    """As Active Job serialises one, with its fields in that order."""
    return {
        "job_class": task,
        "job_id": str(uuid4()),
        "provider_job_id": None,
        "queue_name": queue,
        "priority": None,
        "arguments": arguments,
        "executions": executions,
        "exception_executions": exceptions or {},
        "locale": "en",
        "timezone": "UTC",
    }


def to_json(value):
    """As Rails writes it: with no spaces, and with HTML's characters escaped."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")


class RailsFixture(Driver):
    """A subclass gives `finish`, `give_up` and `retry`, which end a run in each of the three ways."""

    def __init__(self, lab, schema, app=None, time_type="timestamp(6)"):
        self.time_type = time_type
        self.attempts = {}
        """What `retry_on` allows each job. It is in the code, and so in no table."""
        super().__init__(lab, schema, app)

    def install(self, is_new):
        # From here on, now() is stored as Rails would store it.
        self.sql("SET timezone = 'UTC'")
        if is_new:
            self.sql(f"CREATE SCHEMA IF NOT EXISTS {identifier(self.schema)}")
            tables = (Path(__file__).parent / f"{self.backend.name}.sql").read_text()
            self.sql(tables.replace("timestamp(6)", self.time_type))

    def ids(self, text, *values):
        return [row["id"] for row in self.sql(text, *values)]

    def work(self, queue):
        done = []
        while ids := self.take(queue):
            self.finish(ids)
            done += ids
        return done

    def fail_due(self, queue, message=RATE_LIMIT, error="RuntimeError"):
        ids = self.take(queue)
        for n, job in enumerate(ids):
            allowed = self.attempts.pop(job, 1)
            if allowed > 1:
                self.attempts[self.retry(job, error, message.format(n=n))] = allowed - 1
            else:
                self.give_up(job, error, message.format(n=n))
        return ids

    def steps_to_follow(self, finding):
        return [step for step in finding["recovery"] if "sql" in step]

    def pile_up(self, queue):
        return [self.tick(queue, "sync", f"{minutes} min") for minutes in (7, 5, 3, 1)]
