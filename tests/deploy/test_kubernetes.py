import re
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest
import yaml

from queue_doctor import __version__
from tests.deploy.programs import DEPLOY, ROOT, from_conda, run

each_base = pytest.mark.parametrize("base", ["deployment", "sidecar"])


@cache
def rendered(base):
    return run(from_conda("kustomize"), "build", DEPLOY / "kubernetes" / base)


def build(directory, kustomization):
    shutil.copytree(DEPLOY / "kubernetes", directory / "kubernetes")
    (directory / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    documents = yaml.safe_load_all(run(from_conda("kustomize"), "build", directory))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


def resource(base, kind):
    (found,) = (document for document in yaml.safe_load_all(rendered(base)) if document["kind"] == kind)
    return found["spec"]


def pod(base):
    return resource(base, "Deployment")["template"]


def doctor(base):
    (container,) = (each for each in pod(base)["spec"]["containers"] if each["name"] == "queue-doctor")
    return container


@each_base
def test_a_base_fits_the_kubernetes_schemas(base, tmp_path):
    (tmp_path / "all.yaml").write_text(rendered(base))
    said = run(Path(sys.executable).with_name("kubernetes-validate"), "--strict", tmp_path / "all.yaml")
    # It has no schema for a PodMonitor, and only warns.
    assert said.count("INFO") == {"deployment": 4, "sidecar": 3}[base], said


@each_base
def test_the_ingress_the_service_and_the_monitor_lead_to_the_container(base):
    service, monitor, ingress = (resource(base, kind) for kind in ("Service", "PodMonitor", "Ingress"))
    (port,) = doctor(base)["ports"]
    assert service["selector"] == monitor["selector"]["matchLabels"]
    assert service["selector"].items() <= pod(base)["metadata"]["labels"].items()
    assert service["ports"][0]["targetPort"] == monitor["podMetricsEndpoints"][0]["port"] == port["name"]
    assert {"name": "QUEUE_DOCTOR_LISTEN", "value": f"0.0.0.0:{port['containerPort']}"} in doctor(base)["env"]
    (rule,) = ingress["rules"]
    assert rule["http"]["paths"][0]["backend"]["service"]["port"]["name"] == service["ports"][0]["name"]
    assert ingress["tls"][0]["hosts"] == [rule["host"]]


@each_base
def test_secrets_are_files_that_kubernetes_keeps_current(base):
    mounts = {mount["name"]: mount for mount in doctor(base)["volumeMounts"]}
    files = {each["name"]: Path(each["value"]) for each in doctor(base)["env"] if each["name"].endswith("_FILE")}
    assert set(files) == {"QUEUE_DOCTOR_DATABASE_URL_FILE", "QUEUE_DOCTOR_TOKEN_FILE"}
    assert {str(file.parent) for file in files.values()} == {mounts["queue-doctor"]["mountPath"]}
    assert "subPath" not in mounts["queue-doctor"]


def test_both_bases_run_this_version_under_the_same_restrictions():
    alone, beside = doctor("deployment"), doctor("sidecar")
    for key in ("image", "env", "resources", "securityContext"):
        assert alone[key] == beside[key]
    assert alone["image"] == f"queue-doctor:{__version__}"
    assert alone["securityContext"]["runAsNonRoot"]
    assert alone["securityContext"]["readOnlyRootFilesystem"]


def test_nothing_about_the_sidecar_can_hold_up_its_pod():
    spec = pod("sidecar")["spec"]
    assert [container["name"] for container in spec["containers"]] == ["application", "queue-doctor"]
    assert doctor("sidecar")["args"] == ["serve", "--stay-up"]
    assert [key for key in doctor("sidecar") if key.endswith("Probe")] == []
    assert [volume["secret"].get("optional") for volume in spec["volumes"] if "secret" in volume] == [True]
    assert [volume["emptyDir"] for volume in spec["volumes"] if "secret" not in volume] == [{}, {}]


@each_base
def test_the_history_is_on_a_writable_volume(base):
    [file] = (Path(each["value"]) for each in doctor(base)["env"] if each["name"] == "QUEUE_DOCTOR_HISTORY")
    [mount] = (each for each in doctor(base)["volumeMounts"] if Path(each["mountPath"]) == file.parent)
    assert not mount.get("readOnly")
    assert mount["name"] in [volume["name"] for volume in pod(base)["spec"]["volumes"]]


def test_a_rollout_starts_the_new_pod_beside_the_old_one_on_a_claim_that_both_can_write():
    template = pod("deployment")
    assert resource("deployment", "PersistentVolumeClaim")["accessModes"] == ["ReadWriteOnce"]
    assert resource("deployment", "Deployment")["strategy"] == {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    [term] = template["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert term["topologyKey"] == "kubernetes.io/hostname"
    # Only a pod that matches its own term may be the first.
    assert term["labelSelector"]["matchLabels"] == template["metadata"]["labels"]
    assert template["spec"]["securityContext"]["fsGroup"] == doctor("deployment")["securityContext"]["runAsGroup"]


def test_the_component_leaves_other_deployments_and_volumes_alone(tmp_path):
    chosen, other = (yaml.safe_load((DEPLOY / "kubernetes/sidecar/application.yaml").read_text()) for _ in range(2))
    chosen["spec"]["template"]["spec"]["volumes"] = [{"name": "uploads", "emptyDir": {}}]
    other["metadata"] = {"name": "other"}
    (tmp_path / "applications.yaml").write_text(yaml.safe_dump_all([chosen, other]))
    kustomization = {"resources": ["applications.yaml"], "components": ["kubernetes/sidecar/component"]}
    built = build(tmp_path, kustomization)
    assert built["Deployment", "other"] == other
    volumes = built["Deployment", "application"]["spec"]["template"]["spec"]["volumes"]
    assert {"uploads", "queue-doctor"} <= {volume["name"] for volume in volumes}


def test_the_overlay_in_the_manual_sets_the_image_and_the_host(tmp_path):
    overlay = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)[0]
    built = yaml.safe_dump(list(build(tmp_path, yaml.safe_load(overlay.replace("deploy/", ""))).values()))
    assert "queue-doctor.example.com" not in built
    assert "image: queue-doctor:" not in built
