import json
import re
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.deploy.programs import DEPLOY, ROOT, from_conda, run


@pytest.fixture(scope="module")
def compose():
    return json.loads(run(from_conda("docker-compose"), "--file=compose.yaml", "config", "--format=json"))


def test_the_demo_publishes_its_ports_on_loopback_only(compose):
    ports = [port for service in compose["services"].values() for port in service.get("ports", [])]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}


def test_every_file_that_the_demo_mounts_exists(compose):
    volumes = [volume for service in compose["services"].values() for volume in service.get("volumes", [])]
    mounted = [volume["source"] for volume in volumes if volume["type"] == "bind"]
    mounted += [secret["file"] for secret in compose["secrets"].values()]
    assert [path for path in mounted if not Path(path).exists()] == []


def test_the_demos_service_connects_as_the_role_that_grants_prints(compose):
    url = compose["services"]["queue-doctor"]["environment"]["QUEUE_DOCTOR_DATABASE_URL"]
    assert url.startswith("postgres://queue_doctor:")
    printed = run(sys.executable, "-m", "queue_doctor", "grants")
    assert (DEPLOY / "compose/grants.sql").read_text() == printed, "queue-doctor grants > deploy/compose/grants.sql"


def test_the_build_is_sent_what_the_dockerfile_copies_and_nothing_else():
    lines = re.findall(r"^COPY (?!--from)(.+) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    copied = set(" ".join(lines).split())
    assert copied == set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert [name for name in copied if not (ROOT / name).exists()] == []


def test_the_demos_history_is_on_a_volume_that_its_user_owns(compose):
    service, dockerfile = compose["services"]["queue-doctor"], (ROOT / "Dockerfile").read_text()
    [volume] = service["volumes"]
    assert (volume["type"], volume.get("read_only", False)) == ("volume", False)
    assert Path(service["environment"]["QUEUE_DOCTOR_HISTORY"]).parent == Path(volume["target"])
    [(user, group)] = re.findall(r"^USER (\d+):(\d+)$", dockerfile, re.MULTILINE)
    assert re.search(rf"^RUN install -d -o {user} -g {group} .*{volume['target']}$", dockerfile, re.MULTILINE)


def test_the_wheel_holds_the_historys_schema(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    [path] = tmp_path.glob("*.whl")
    with ZipFile(path) as wheel:
        assert "queue_doctor/diagnosis/history/schema.sql" in wheel.namelist()
