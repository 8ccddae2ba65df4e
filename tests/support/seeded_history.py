"""A history file, as a service that had watched for days would have left it."""

import time

from queue_doctor.diagnosis.history.hours import queue_ids
from queue_doctor.diagnosis.history.store import Store
from queue_doctor.model.usual import Hour
from queue_doctor.signs.hours import hour_of


def seed_history(lab, path, days=3, **hours):
    """Every hour of each queue was the `Hour` that is given for it. Returns the setting that names the file."""
    [source], now = lab.call("server_info")["sources"], hour_of(time.time())

    def fill(db):
        ids = queue_ids(db, source["name"], hours)
        rows = [(at, ids[queue], *hour) for queue, hour in hours.items() for at in range(now - 24 * days, now)]
        db.executemany(f"INSERT INTO hours VALUES (?, ?{', ?' * len(Hour._fields)})", rows)

    store = Store(path)
    store.run(fill)
    assert store.problem is None
    return {"history": path}
