"""A stand-in for an application's own SQL endpoint, which types values by running the real postgres.js."""

import json
import re
import threading
from contextlib import contextmanager

from psycopg.conninfo import conninfo_to_dict

from tests.support.commands import SQL_TOKEN
from tests.support.lab import variables
from tests.support.node_process import NodeProcess
from tests.support.stand_in import stand_in


@contextmanager
def postgres_js(lab):
    """Yields a function from a query and its parameters to the rows, as JSON gives them."""
    address = conninfo_to_dict(lab.url)
    options = {**address, "database": address["dbname"], "max": 1}
    options = {key: options.get(key) for key in ("host", "port", "user", "password", "database", "max")}
    lock = threading.Lock()
    with lab.node.run("driver.mjs", {"PGBOSS_VERSION": lab.version, "TZ": "UTC"}) as process:
        node = NodeProcess(process)
        node.js(f"globalThis.sql = (await load('postgres')).default({json.dumps(options)})")

        def rows(query, params):
            with lock:
                return node.js(
                    f"return await sql.begin('read only', tx => tx.unsafe(...{json.dumps([query, params])}))"
                )

        yield rows


def breaks_the_contract(query, params):
    strings = [item for param in params for item in (param if isinstance(param, list) else [param]) if item]
    return (
        len(query) > 10_000
        or ";" in query
        or not query.upper().startswith(("SELECT", "WITH"))
        or query.upper().startswith("WITH RECURSIVE")
        or len(params) > 32
        or any(len(text) > 10_000 for text in strings)
    )


@contextmanager
def javascript_endpoint(lab):
    def answer(request):
        body = json.loads(request.body)
        if breaks_the_contract(body["query"], body["params"]):
            return 422, {}, json.dumps({"error": "query_rejected", "details": "outside the contract"})
        found = rows(body["query"], body["params"])
        return 200, {}, json.dumps({"rows": found[:1000], "truncated": len(found) > 1000})

    with postgres_js(lab) as rows, stand_in(answer) as (url, received):
        yield f"{url}/api/admin/sql", received


MOST_REQUESTS = 10
"""In one diagnosis, as the manual states."""
_MOVES_WITH_THE_CLOCK = re.compile(
    r"checkedAt|watchedSince|.*(Age|age|Wait|late|silent)Seconds|summary|explanation|verify|sql|code|databases|buckets"
)


def steady(value):
    if isinstance(value, dict):
        return {key: steady(member) for key, member in value.items() if not _MOVES_WITH_THE_CLOCK.fullmatch(key)}
    return [steady(item) for item in value] if isinstance(value, list) else value


def over(url, **settings):
    return variables(
        http_sql_url=url, http_sql_token=SQL_TOKEN, database_url="postgres://never-used.invalid/app", **settings
    )
