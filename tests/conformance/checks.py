"""Which systems play a scene, and what is checked of every finding."""

from collections import defaultdict
from importlib import import_module

import pytest

from queue_doctor.backends import BACKENDS
from queue_doctor.rules import find_rule

SYSTEMS = {backend.name: import_module(f"tests.systems.{backend.name}") for backend in BACKENDS}
DRIVERS = {name: driver for system in SYSTEMS.values() for name, driver in system.DRIVERS.items()}
PLAYED = defaultdict(set)
"""For each rule, the backends that play a scene of it."""


WAYS_OF_READING = ("pgboss", "pgboss-12.27.0", "graphile", "procrastinate", "pgqueuer", "pgmq", "table", "queen")
"""Between them they take every path through the shared reader, so they stand for all in a scene about that alone."""


def systems(*abilities, rule=None, but=(), among=DRIVERS, needs_job_rows=False, needs_actions=False):
    """Runs a test on each system that claims the rule and declares the abilities."""
    names = [
        name
        for name, driver in DRIVERS.items()
        if driver.abilities.issuperset(abilities)
        and (driver.has_job_rows or not needs_job_rows)
        and (driver.backend.operator or not needs_actions)
        and name in among
        and name not in but
        and (rule is None or find_rule(rule).is_served_by(driver.backend.sections))
    ]
    assert names
    PLAYED[rule] |= {DRIVERS[name].backend.name for name in names}
    return pytest.mark.parametrize("system", names, indirect=True)


def found(lab, *expected, also=(), **settings):
    """The findings in the order given as "rule queue", which must be all of them. Each gets its proof's rows."""
    report, names = lab.diagnose(**settings), sorted([*expected, *also])
    assert report["complete"], report["summary"]
    by_name = {" ".join([each["rule"], *each["queues"]]): each for each in report["findings"]}
    assert (sorted(by_name), len(report["findings"])) == (names, len(names)), report["findings"]
    with lab.connect(lab.url) as reader:
        return [by_name[name] | {"proof": reader.execute(by_name[name]["verify"]).fetchall()} for name in expected]


def seen(system, *expected, **settings):
    """As `found`, beside what the driver declares to come with those findings."""
    also = {other for name in expected for other in system.accompanying.get(name, ())}
    return found(system.lab, *expected, also=also - {*expected}, **settings)


def evidence(finding, *names):
    return tuple(finding["evidence"][name] for name in names)


def proof(finding, *columns):
    return [tuple(row[column] for column in columns) for row in finding["proof"]]


def proves(finding, *values):
    """For a system's own proof, whose columns are its own: whether one row has all of these values."""
    return any({*map(str, values)} <= {*map(str, row.values())} for row in finding["proof"])


def texts(ids):
    return sorted(map(str, ids))
