"""Sets up the demo's database, and takes it down again."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec

import psycopg

from queue_doctor.backends import BACKENDS
from queue_doctor.backends.backend import Backend
from queue_doctor.backends.grants import grants_sql
from queue_doctor.db.sql import literal
from queue_doctor.demo.postgres import ThrowawayPostgres
from queue_doctor.demo.programs import Progress, postgres_bin

STAGED = [backend for backend in BACKENDS if find_spec(f"queue_doctor.demo.scenes.{backend.name}")]
"""The queue systems that the demo has a scene for."""


@contextmanager
def sick_queues(backends: Sequence[Backend], progress: Progress) -> Iterator[str]:
    """Yields the URL of a least-privilege role, once every fault is in place."""
    bin_directory = postgres_bin(progress)
    progress("Starting a throwaway PostgreSQL")
    with ThrowawayPostgres(bin_directory) as postgres, ExitStack() as scenes:
        for backend in backends:
            scenes.enter_context(
                import_module(f"queue_doctor.demo.scenes.{backend.name}").stage(postgres.url(), progress)
            )
        password = secrets.token_hex(16)
        with psycopg.connect(postgres.url(), autocommit=True) as connection:
            schemas = [(backend.usual_schema, backend) for backend in backends]
            connection.execute(grants_sql("queue_doctor", schemas).encode())
            connection.execute(f"ALTER ROLE queue_doctor PASSWORD {literal(password)}".encode())
        yield f"postgres://queue_doctor:{password}@127.0.0.1:{postgres.port}/postgres?sslmode=disable"
