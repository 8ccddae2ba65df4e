"""The commands, each in a process of its own."""

import asyncio
import os
import subprocess
import sysconfig
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import mcp
import trustme
from prometheus_client.parser import text_string_to_metric_families

from queue_doctor.demo.postgres import free_port
from tests.support.forked import Forked
from tests.support.lab import eventually, variables

TOKEN = "test-token-0123456789abcdef"
SQL_TOKEN = "sql-token-0123456789abcdef0123456789"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
_KEPT = ("QUEUE_DOCTOR_CACHE_DIR", "QUEUE_DOCTOR_POSTGRES_BIN", "QUEUE_DOCTOR_NODE_BIN")


def script(name):
    return str(Path(sysconfig.get_path("scripts")) / name)


def clean_environment(extra):
    def is_ours(name):
        return name.startswith(("QUEUE_DOCTOR_", "DATABASE_URL")) and name not in _KEPT

    return {**{name: value for name, value in os.environ.items() if not is_ours(name)}, **extra}


def run(*arguments, environment=None, program="queue-doctor", as_installed=False, typed=None):
    if program == "queue-doctor" and not as_installed and typed is None and arguments[:1] != ("demo",):
        with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
            code = Forked(arguments, clean_environment(environment or {}), stdout.name, stderr.name).wait(240)
            return subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())
    return subprocess.run(
        [script(program), *arguments],
        env=clean_environment(environment or {}),
        input=typed or "",
        capture_output=True,
        text=True,
        timeout=240,
    )


def issue_certificate(directory, key_type=trustme.KeyType.ECDSA):
    """Returns the service's variables, and the path of the CA that a client must trust."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1", key_type=key_type)
    certificate.cert_chain_pems[0].write_to_path(directory / "cert.pem")
    certificate.private_key_pem.write_to_path(directory / "key.pem")
    authority.cert_pem.write_to_path(directory / "ca.pem")
    return variables(tls_cert=directory / "cert.pem", tls_key=directory / "key.pem"), directory / "ca.pem"


@dataclass
class Service:
    url: str
    process: subprocess.Popen
    client: httpx2.Client
    log_path: Path

    def get(self, path, **params):
        return self.client.get(path, params=params)

    def metrics(self):
        """Each sample's value, by name and then by its label values in the order of the labels' names."""
        samples = defaultdict(dict)
        for family in text_string_to_metric_families(self.get("/metrics").raise_for_status().text):
            for sample in family.samples:
                labels = tuple(value for _, value in sorted(sample.labels.items()))
                samples[sample.name.removeprefix("queue_doctor_")][labels] = sample.value
        return samples

    def wait_for_refresh(self):
        """For one that began after this call."""
        for _ in range(2):
            before = self.metrics()["last_refresh_timestamp_seconds"]
            eventually(lambda: self.metrics()["last_refresh_timestamp_seconds"] != before)  # noqa: B023
        return self.metrics()

    def sql(self, query, params=None, **headers):
        headers = {"Authorization": f"Bearer {SQL_TOKEN}", **headers}
        return self.client.post("/api/admin/sql", json={"query": query, "params": params}, headers=headers)

    @property
    def log(self):
        return self.log_path.read_text()


@contextmanager
def service(environment, *flags, port=None, as_installed=False):
    port = port or free_port()
    url = f"{'https' if 'QUEUE_DOCTOR_TLS_CERT' in environment else 'http'}://127.0.0.1:{port}"
    environment = clean_environment({**variables(token=TOKEN, listen=f"127.0.0.1:{port}"), **environment})
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([script("queue-doctor"), "serve", *flags], env=environment, stdout=log, stderr=log)
        if as_installed
        else Forked(["serve", *flags], environment, log.name, log.name) as process,
        httpx2.Client(base_url=url, headers=AUTHORIZED, verify=False, timeout=60, trust_env=False) as client,
    ):
        running = Service(url, process, client, Path(log.name))

        def is_up():
            assert process.poll() is None, running.log
            try:
                return client.get("/healthz").is_success
            except httpx2.TransportError:
                return False

        try:
            eventually(is_up)
            yield running
        finally:
            process.terminate()


def with_client(program, environment, use, **options):
    async def session():
        async with mcp.Client(mcp.StdioServerParameters(command=script(program), env=environment), **options) as client:
            return await use(client)

    return asyncio.run(session())
