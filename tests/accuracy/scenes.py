"""Draws a scene from a seed: a workload, a fault, and the moment at which the queue is looked at."""

from dataclasses import dataclass
from functools import cached_property
from random import Random

from tests.accuracy.arrivals import log_uniform
from tests.accuracy.faults import FAULTS, Fault
from tests.accuracy.harm import HARMS
from tests.accuracy.model import HOUR, MINUTE, ONSET, Library, Workload
from tests.accuracy.simulator import simulate
from tests.accuracy.workloads import WORKLOADS, neighbour

QUEUE, NEIGHBOUR = "orders", "cache"
# The oldest leaves a hung job within the longest expiry.
_AGES = (20 * MINUTE, 22.5 * HOUR)


@dataclass(frozen=True)
class Scene:
    workload: Workload
    fault: Fault
    fault_name: str
    library: Library
    age: float

    @cached_property
    def history(self):
        return simulate(self.workload, self.fault, self.library, ONSET + self.age)

    @cached_property
    def harm(self):
        sound = simulate(self.workload, Fault(), self.library, ONSET + self.age)
        return HARMS[self.fault_name](self.workload, sound, self.history)

    @property
    def tasks(self):
        return {job.arrival.task for job in self.history.jobs}

    def neighbour(self):
        return Scene(neighbour(Random(0)), Fault(), "none", self.library, self.age)

    def describe(self):
        about = {"age_min": self.age / MINUTE, **self.fault.about, **self.workload.about}
        about["jobs"] = len(self.history.jobs)
        return ", ".join(
            f"{name}={round(x, 3 if x < 1 else 1) if type(x) is float else x}" for name, x in about.items()
        )


def draw(key, workload_name, fault_name, library, age=None):
    """The same key always gives the same scene."""
    random = Random(f"{key} {workload_name} {fault_name}")
    age = age or log_uniform(random, *_AGES)
    workload = WORKLOADS[workload_name](random, ONSET + age)
    return Scene(workload, FAULTS[fault_name](random, workload, age), fault_name, library, age)
