"""Measures diagnosis on the synthetic scenes of one seed. Seeds from 1000 are the benchmark's: tune on others."""

import argparse
from textwrap import indent

from tests.accuracy import tables
from tests.accuracy.faults import FAULTS
from tests.accuracy.systems import SYSTEMS
from tests.accuracy.trials import measure
from tests.accuracy.workloads import WORKLOADS
from tests.support.servers import install_node, superuser_url

parser = argparse.ArgumentParser(prog="python -m tests.accuracy", description=__doc__)
parser.add_argument("--seed", type=int, required=True)
for option, choices in (("--system", SYSTEMS), ("--workload", WORKLOADS), ("--fault", FAULTS)):
    parser.add_argument(option, choices=choices, action="append", help="only this one; may be repeated")
parser.add_argument("--show", action="store_true", help="print each miss, wrong cause and false alarm")
options = parser.parse_args()

with superuser_url() as url:
    chosen = (options.system or SYSTEMS, options.workload or WORKLOADS, options.fault or FAULTS)
    results = measure(url, install_node(), options.seed, *chosen)
for trial in results.trials:
    if options.show and trial.mistake:
        scene = f"--system {trial.system} --workload {trial.workload} --fault {trial.fault}"
        print(f"{trial.mistake}: {scene}\n{indent(trial.story, '    ')}")
tables.show(results)
