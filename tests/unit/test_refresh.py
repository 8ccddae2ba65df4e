import asyncio
from types import SimpleNamespace

import pytest

from queue_doctor.db.reader import Spent
from queue_doctor.diagnosis.cost import Cost, Costs
from queue_doctor.diagnosis.doctor import Examination
from queue_doctor.diagnosis.history.history import History
from queue_doctor.metrics.exporter import Exporter
from queue_doctor.settings.load import load_settings
from tests.unit.snapshots import NOW


@pytest.mark.parametrize(("read_seconds", "pause"), [([0.1, 0.4], 60), ([5, 5], 190)])
def test_the_refresher_rests_nineteen_times_as_long_as_a_slow_diagnosis_took(read_seconds, pause, monkeypatch):
    async def examine(*_, **__):
        return Examination(NOW, [], [], {}, [Cost(NOW, [Spent("the jobs", seconds) for seconds in read_seconds])])

    async def sleep(seconds):
        raise TimeoutError(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    exporter = Exporter(
        SimpleNamespace(
            settings=load_settings({}, needs_database=False), databases=[], examine=examine, history=History(None)
        )
    )
    with pytest.raises(TimeoutError) as slept:
        asyncio.run(exporter.keep_fresh())
    assert slept.value.args == (pause,)
    assert f"queue_doctor_refresh_interval_seconds {pause}.0" in exporter.exposition().decode()


def test_a_read_that_timed_out_is_remembered_for_its_own_source():
    costs = Costs()
    costs.note_timeouts("a", [Spent("the queues", 0.1), Spent("the jobs", 5, timed_out=True)])
    assert (costs.too_slow("a"), costs.too_slow("b")) == ({"the jobs"}, set())
