"""graphile-worker. It deletes a job that succeeds, records no workers, and has a queue for each task."""

import math

from tests.accuracy.model import HOUR, MINUTE, Library
from tests.accuracy.systems.system import System
from tests.systems import graphile

_JOBS, _TASKS = f"{graphile.SCHEMA}._private_jobs", f"{graphile.SCHEMA}._private_tasks"

# Even the last failure moves `run_at` ahead by its backoff. Neither a fetch nor a failure touches `updated_at`.
_ROWS = f"""
    INSERT INTO {_TASKS} (identifier) SELECT task FROM tasks;
    INSERT INTO {_JOBS} (id, task_id, payload, run_at, attempts, max_attempts, last_error, created_at, updated_at,
                         locked_at, locked_by) OVERRIDING SYSTEM VALUE
    SELECT n, known.id, payload::json,
           pg_temp.at(CASE WHEN state <> 'failed' THEN due WHEN outcome = 'lost' THEN ended
                           ELSE ended + exp(least(starts, 10)) END),
           starts, attempts, error, pg_temp.at(created), pg_temp.at(created),
           CASE state WHEN 'running' THEN pg_temp.at(started) END,
           CASE state WHEN 'running'
                THEN 'pool-' || left(md5(CASE outcome WHEN 'lost' THEN -n ELSE worker END::text), 18) END
    FROM jobs JOIN queues USING (queue) JOIN {_TASKS} AS known ON identifier = task ORDER BY n
"""


class Graphile(System):
    library = Library(
        backoff=lambda first, attempt, chance: math.exp(min(attempt, 10)),
        takes_back_after=4 * HOUR + 5 * MINUTE,
        takes_back_live_runs=True,
    )
    keeps_completed = False
    tables = f"{_JOBS}, {_TASKS}"
    rows = _ROWS

    def install(self):
        graphile.install(self.lab, graphile.VERSIONS[-1], graphile.SCHEMA)

    def queues(self, scene):
        return scene.tasks
