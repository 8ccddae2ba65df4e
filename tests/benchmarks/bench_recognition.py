"""What it takes to find the queue systems in a database of 5,000 other tables."""

import asyncio
import os

from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.settings.load import load_settings
from tests.benchmarks.meter import measure
from tests.support.servers import fresh_lab

_TABLES, _AT_ONCE = 5000, 250
_MOST_SECONDS = 1
_NAMES = ("orders_{}", "q_{}", "import_{}_jobs", "a_{}", "users_{}")
"""Some fit the patterns by which queue tables are looked for."""
_COLUMNS = "id bigserial PRIMARY KEY, status text, created_at timestamptz, " + ", ".join(
    f"c{n} text" for n in range(15)
)


def run(server_url, node, verdicts):
    async def survey():
        async with Doctor(load_settings(lab.environment())) as doctor:
            [found] = await doctor.survey()
            verdicts.require("recognition, pg-boss alone", [source.name for source in found.sources] == ["pgboss"])

    with fresh_lab(server_url, node) as lab:
        lab.start()
        for first in range(0, _TABLES, _AT_ONCE):
            names = (_NAMES[n % len(_NAMES)].format(n) for n in range(first, first + _AT_ONCE))
            lab.sql("; ".join(f"CREATE TABLE {name} ({_COLUMNS})" for name in names))
        lab.sql("ANALYZE")
        works = {
            "recognition": lambda: asyncio.run(survey()),
            "check": lambda: lab.call("server_info", audit_log=os.devnull),
            "a diagnosis": lambda: lab.diagnose(audit_log=os.devnull),
        }
        for name, work in works.items():
            seconds = sorted(measure(lab, work).seconds for _ in range(3))[1]
            verdicts.check(f"{name} among {_TABLES:,} tables, seconds", seconds, _MOST_SECONDS)
