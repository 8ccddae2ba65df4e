"""Runs real queues through days of healthy life. Exits 1 on any warning, or if a planted fault goes unreported."""

import argparse
import asyncio
import sys
import time
from datetime import UTC, datetime
from random import Random

from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.settings.load import load_settings
from tests.soak.faults import plant_faults
from tests.soak.life import DAY, QUEUES, Life
from tests.soak.timeline import live
from tests.soak.watch import Watch
from tests.soak.world import open_world
from tests.support.lab import LATEST


def next_thursday():
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    return today + (7 - (today.weekday() - 3) % 7) * DAY


def show(title, counts):
    print(f"{title}: {', '.join(f'{name}: {count:,}' for name, count in sorted(counts.items())) or 'none'}")


async def soak(seed, days, pgboss_version):
    # The day and night before the first diagnosis give the nightly queue its history.
    start = next_thursday()
    watched_from = start + 1.125 * DAY
    end = watched_from + days * DAY
    events = Life(Random(seed), start, days + 2).events
    with open_world(start, QUEUES, pgboss_version) as world:
        async with Doctor(load_settings(world.lab.environment())) as doctor:
            watch = Watch(world, doctor, seed)
            for now in live(world, events, end):
                if now >= watched_from:
                    await watch.look()
                if (now.hour, now.minute) == (0, 0):
                    print(f"{now:%a %F}", flush=True)
            for system, tally in world.tallies.items():
                show(f"{system} completed {sum(tally['completed'].values()):,} jobs", tally["completed"])
                print(f"  {tally['failed']} runs failed, and {tally['interrupted']} were interrupted by a restart")
            planted = await plant_faults(world, doctor)
    show("Diagnoses", watch.diagnoses)
    show("Notes", watch.notes)
    show("Unchecked", watch.unchecked)
    show("Warnings excused, for a nightly queue that has no history yet", watch.excused)
    show("False alarms", watch.alarms)
    missed = [fault for fault, is_reported in planted.items() if not is_reported]
    print(f"Planted faults: {len(planted)}. Missed: {', '.join(missed) or 'none'}")
    return not (watch.alarms or missed)


parser = argparse.ArgumentParser(prog="python3 run.py soak", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--days", type=int, default=9, help="simulated days to diagnose")
parser.add_argument("--pg-boss", choices=("12.27.0", LATEST), default=LATEST)
options = parser.parse_args()
if options.days < 1:
    parser.error("--days must be at least 1")
began = time.monotonic()
passed = asyncio.run(soak(options.seed, options.days, options.pg_boss))
run = f"seed {options.seed}, {options.days} days, pg-boss {options.pg_boss}, {time.monotonic() - began:.0f}s"
print(f"{'Passed' if passed else 'FAILED'}: {run}")
sys.exit(0 if passed else 1)
