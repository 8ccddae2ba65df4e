"""Wraps calls to pg-boss in a script that runs as it is printed."""

import json
from textwrap import indent

from queue_doctor.backends.pgboss.layout import Layout
from queue_doctor.backends.pgboss.statements import as_configured
from queue_doctor.model.report import Code


def script(layout: Layout, calls: str) -> Code:
    """The calls see a started `boss`, which migrates nothing, and runs neither a supervisor nor the scheduler."""
    load = "import { PgBoss } from 'pg-boss'"
    options = "migrate: false, supervise: false, schedule: false"
    if layout.has_archive:
        load = "import PgBoss from 'pg-boss'"
        # Its retention is an option of each process, and the application's may be longer than the default.
        options += ", deleteAfterDays: 36500"
    elif not layout.has_heartbeats:
        # The first releases of 12 have the tables of 11, and export the class by name.
        load = "import * as library from 'pg-boss'\nconst PgBoss = library.PgBoss ?? library.default"
    elif layout.schema.has("instance", "workers"):
        options += ", registerInstance: false"
    text = (
        "// Save as fix.mjs in your application's directory, and run: DATABASE_URL=postgres://... node fix.mjs\n"
        f"{load}\n"
        "const connectionString = process.env.DATABASE_URL\n"
        "if (!connectionString) throw new Error('Set DATABASE_URL to the URL that the application uses')\n"
        f"const boss = new PgBoss({{ connectionString, schema: {js(as_configured(layout))},\n  {options} }})\n"
        f"await boss.start()\ntry {{\n{indent(calls, '  ')}\n}} finally {{\n  await boss.stop()\n}}"
    )
    return Code(language="javascript", text=text)


def run_sql(sql: str) -> str:
    return f"await boss.getDb().executeSql({js(' '.join(line.strip() for line in sql.splitlines()))})"


def js(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())
