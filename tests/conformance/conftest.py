import secrets
from contextlib import ExitStack

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from queue_doctor.demo.python import run_app
from tests.conformance.checks import DRIVERS
from tests.integration.conftest import node as node
from tests.integration.conftest import own_server as own_server
from tests.integration.conftest import server_url as server_url
from tests.support.lab import LATEST, Lab
from tests.support.servers import fresh_lab


@pytest.fixture(scope="session")
def install():
    """Gives a function that puts a system into a lab. One process of each Python library serves every test."""
    with ExitStack() as processes:
        apps = {}

        def installed(name, lab, schema=None):
            if name in ("procrastinate", "oban") and name not in apps:
                apps[name] = processes.enter_context(run_app(name, print))
            return DRIVERS[name](lab, schema or ("pgboss" if "pgboss" in name else "work_queue"), apps.get(name))

        yield installed


def version_of(name):
    return name.partition("-")[2] or LATEST


@pytest.fixture(scope="session")
def template(server_url, node, install):
    """Gives a function that names a database in which a system is installed already, to be copied."""
    made = {}
    with psycopg.connect(server_url, autocommit=True) as server:

        def database_with(name):
            if name not in made:
                made[name] = database = f"queue_doctor_template_{secrets.token_hex(4)}"
                server.execute(f"CREATE DATABASE {database}")
                with Lab(make_conninfo(server_url, dbname=database), node, database, version_of(name)) as lab:
                    install(name, lab)
                    lab.sql(f"DROP OWNED BY {database}; DROP ROLE {database}")
            return made[name]

        yield database_with
        for database in made.values():
            server.execute(f"DROP DATABASE {database} WITH (FORCE)")


@pytest.fixture
def lab(request, server_url, node, template):
    """Every session is nine hours ahead of UTC, in which Oban writes its times without a zone."""
    name = request.node.callspec.params.get("system") if hasattr(request.node, "callspec") else None
    with fresh_lab(server_url, node, version_of(name or ""), template=name and template(name)) as lab:
        lab.connect().execute(f"ALTER DATABASE {lab.role} SET timezone = 'Asia/Tokyo'")
        yield lab


@pytest.fixture
def system(request, lab, install):
    system = install(request.param, lab)
    if request.path.stem in ("test_failures", "test_workers", "test_storage", "test_signs"):
        lab.follow_by_actions()
    return system
