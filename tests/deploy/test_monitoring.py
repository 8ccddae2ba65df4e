import json
import re

import pytest
import yaml

from queue_doctor.metrics import catalog
from tests.deploy.programs import DEPLOY, ROOT, find_promtool, run

ALERTS = DEPLOY / "prometheus/alerts.yml"
ALERT_TESTS = DEPLOY / "prometheus/alerts.test.yml"
DASHBOARD = DEPLOY / "grafana/dashboard.json"


@pytest.fixture(scope="module")
def promtool():
    return find_promtool()


def alerts():
    groups = yaml.safe_load(ALERTS.read_text())["groups"]
    return [rule for group in groups for rule in group["rules"] if "alert" in rule]


def metrics_in(path):
    names = re.findall(r"\bqueue_doctor_\w+", path.read_text())
    return {re.sub(r"(?<=_seconds)_(bucket|count|sum)$", "", name) for name in names}


def test_the_alert_rules_pass_their_own_tests(promtool):
    run(promtool, "check", "rules", "--lint-fatal", ALERTS)
    run(promtool, "test", "rules", ALERT_TESTS)


def test_every_alert_has_a_test_in_which_it_fires():
    checks = [check for test in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for check in test["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == {rule["alert"] for rule in alerts()}


def test_one_alert_pages():
    paging = [rule["alert"] for rule in alerts() if rule["labels"]["severity"] != "warning"]
    assert paging == ["QueueDoctorCriticalFault"]


def test_the_manual_lists_every_alert():
    manual = (ROOT / "docs/deploying.md").read_text()
    assert set(re.findall(r"QueueDoctor\w+", manual)) == {rule["alert"] for rule in alerts()}


def test_every_query_of_the_dashboard_parses(promtool, tmp_path):
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "5m")} for n, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in run(promtool, "check", "rules", tmp_path / "rules.yml")


@pytest.mark.parametrize("path", [ALERTS, ALERT_TESTS, DASHBOARD], ids=lambda path: path.name)
def test_every_metric_in_use_is_one_that_the_service_documents(path):
    assert metrics_in(path)
    assert metrics_in(path) - metrics_in(ROOT / "docs/metrics.md") == set()


def test_prometheus_accepts_the_demos_configuration(promtool):
    # Syntax only: the files that it names are where the container mounts them.
    run(promtool, "check", "config", "--syntax-only", DEPLOY / "compose/prometheus.yml")


def test_the_dashboard_shows_each_sign_beside_its_usual_and_the_state_of_the_history():
    panels = [[target["expr"] for target in panel["targets"]] for panel in json.loads(DASHBOARD.read_text())["panels"]]
    for metric in catalog.SIGNS.values():
        [(now, usual)] = (queries for queries in panels if metric.name in queries[0])
        assert 'reading="now"' in now
        assert 'reading="usual"' in usual
    assert catalog.HISTORY_OK.name in metrics_in(DASHBOARD)
