"""How often a first diagnosis notices a fault, names its cause, and raises a false alarm, on synthetic scenes."""

from tests.accuracy import tables
from tests.accuracy.trials import measure

# Rules are tuned on seeds below 100, and never on this one.
_SEED = 1001


def run(server_url, node, verdicts):
    results = measure(server_url, node, _SEED)
    tables.show(results)
    faulty, healthy = tables.split(results.trials)
    verdicts.require("at least 95% noticed", tables.percent(faulty, "is_alarm") >= 95)
    verdicts.require("at least 85% with the cause first", tables.percent(faulty, "is_cause_first") >= 85)
    verdicts.check("false alarms, in percent", tables.percent(healthy, "is_alarm"), 1)
    verdicts.require("every diagnosis complete", all(trial.is_complete for trial in results.trials))
