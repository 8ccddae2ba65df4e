"""Home-made job tables: those that a block of the config file describes, and those of a few frameworks."""

from collections.abc import Iterable

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.table.frameworks import FRAMEWORKS
from queue_doctor.backends.table.mapped import MappedTable
from queue_doctor.backends.table.mapping import TableMapping
from queue_doctor.db.catalog import Schema

_FULLEST = {
    "table": "jobs",
    "state": "state",
    "states": {state: state for state in ("waiting", "running", "completed", "failed")},
    **{key: key for key in ("queue", "task", "payload", "attempts", "resets", "error", "startedAt", "finishedAt")},
}


class HomeMade(MappedTable):
    """Stands for every mapping in the list of backends, with the rules that the fullest one has."""

    def __init__(self) -> None:
        super().__init__(TableMapping.model_validate(_FULLEST))
        self.sought_tables = [name for each in FRAMEWORKS for name in (f"*{each.usual_table}", *each.side_tables)]
        self.payload_columns = sorted({name for each in FRAMEWORKS for name in each.stored_payloads})

    def variants(self, schema: Schema) -> Iterable[Backend]:
        return [framework(schema, name) for framework in FRAMEWORKS for name in framework.tables_in(schema)]
