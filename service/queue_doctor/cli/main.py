"""The `queue-doctor` command."""

import asyncio
import signal
import sys
import traceback
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer
from rich.console import Console
from rich.markdown import Markdown

from queue_doctor import __version__
from queue_doctor.backends import BACKENDS
from queue_doctor.backends.backend import Backend
from queue_doctor.backends.grants import grants_sql
from queue_doctor.backends.table.mapped import MappedTable
from queue_doctor.cli.map_table import print_draft
from queue_doctor.cli.one_call import call_once, print_json
from queue_doctor.cli.render_info import render_info
from queue_doctor.cli.render_markdown import render_failure, render_markdown
from queue_doctor.cli.render_report import render_report
from queue_doctor.cli.startup import COULD_NOT_RUN, start, start_logging
from queue_doctor.cli.terminal import Terminal
from queue_doctor.db.sql import check_name
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.callers import digest, new_token
from queue_doctor.model.errors import BadArgumentError, DoctorError, SettingsError
from queue_doctor.model.report import Status
from queue_doctor.rules import RULES, find_rule
from queue_doctor.settings.load import load_settings
from queue_doctor.settings.variables import Settings
from queue_doctor.tools.diagnose import diagnose as diagnose_tool
from queue_doctor.tools.fitting import ANSWER_BYTES
from queue_doctor.tools.server_info import server_info

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_EXIT_CODES = {Status.HEALTHY: 0, Status.WARNING: 1, Status.CRITICAL: 2, Status.UNKNOWN: COULD_NOT_RUN}

app = typer.Typer(
    help="What is wrong with a PostgreSQL job queue, why, and the safest way out. "
    "Settings are environment variables: start with QUEUE_DOCTOR_DATABASE_URL.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Format(StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"
    JSON = "json"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"queue-doctor {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def diagnose(
    form: Annotated[
        Format | None, typer.Option("--format", help="By default, text. markdown suits a ticket or a mail.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    queue: Annotated[str | None, typer.Option(help="Only this queue.")] = None,
    rule: Annotated[str | None, typer.Option(help="Only this rule.")] = None,
    source: Annotated[str | None, typer.Option(help="Only this source.")] = None,
    window_hours: Annotated[float, typer.Option(help="How far back to look.")] = 24,
    limit: Annotated[
        int | None, typer.Option(help="The most findings to print. By default 20, or in JSON fewer if they are long.")
    ] = None,
) -> int:
    """Diagnose once, straight from the database.

    Exits 0 if healthy, 1 for a warning, 2 if critical, and 3 if unknown or it could not run.
    """
    if as_json and form not in (None, Format.JSON):
        raise BadArgumentError(f"--json and --format {form} ask for different things. Give one.")
    as_json |= form is Format.JSON
    arguments = {"queue": queue, "rule": rule, "source": source, "windowHours": window_hours, "limit": limit}
    try:
        report = call_once(start(), diagnose_tool, arguments, budget=ANSWER_BYTES if as_json else None)
    except DoctorError as error:
        if as_json:
            from queue_doctor.api.problems import Problem

            print_json(Problem.of(error))
        elif form is Format.MARKDOWN:
            print(render_failure(str(error)))
        raise
    if as_json:
        print_json(report)
    elif form is Format.MARKDOWN:
        print(render_markdown(report))
    else:
        render_report(report, Terminal())
    return _EXIT_CODES[report.status]


@app.command()
def check(as_json: AsJson = False) -> int:
    """Try the settings, connection and grants.

    Exits 0 if ready, and 3 if not.
    """
    info = call_once(start(), server_info, {})
    if as_json:
        print_json(info)
    else:
        render_info(info, Terminal())
    return 0 if info.ready else COULD_NOT_RUN


@app.command("map")
def map_table(
    table: Annotated[str, typer.Argument(metavar="SCHEMA.TABLE", help="A table or a view that holds jobs.")],
    database: Annotated[str | None, typer.Option(help="One of the config file's. By default, the first.")] = None,
) -> None:
    """Draft the config file's block for a job table of your own."""
    asyncio.run(print_draft(start(), table, database))


@app.command()
def serve(
    stay_up: Annotated[
        bool, typer.Option("--stay-up", help="With bad settings, answer 503 until they are fixed, instead of exiting.")
    ] = False,
) -> None:
    """Run the service. Needs QUEUE_DOCTOR_TOKEN."""
    from queue_doctor.api import server, staying_up

    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    load = partial(load_settings, needs_token=True)
    while True:
        try:
            if stay_up:
                start_logging("warn")
                staying_up.wait_for_good_settings(load)
            settings = start(needs_token=True)
            with server.bind(settings.listen) as listener:
                return server.serve(settings, listener, load)
        except SettingsError:
            if not stay_up:
                raise


@app.command()
def demo(
    backend: Annotated[str, typer.Option(help="The queue system to show, or all.")] = "pgboss",
    as_json: AsJson = False,
    keep_serving: Annotated[
        bool, typer.Option("--serve", help="Keep it up, behind the service, until Ctrl-C.")
    ] = False,
) -> None:
    """Diagnose real faults in a throwaway database."""
    from queue_doctor.cli.demo import run_demo

    run_demo(backend, as_json=as_json, keep_serving=keep_serving)


@app.command()
def grants(
    role: Annotated[
        str | None, typer.Option(help="The role to create. By default queue_doctor, or queue_doctor_writer.")
    ] = None,
    backend: Annotated[str | None, typer.Option(help="The queue system. By default, those found, or pgboss.")] = None,
    schema: Annotated[
        str | None, typer.Option(help="The queue's schema. By default, those found in the database, or the usual one.")
    ] = None,
    stats: Annotated[
        bool, typer.Option("--stats", help="Also let it see other roles' transactions and statements, and sequences.")
    ] = False,
    write: Annotated[bool, typer.Option("--write", help="The separate role that actions write as.")] = False,
    database: Annotated[
        str | None, typer.Option(help="A database of the config file, or default. By default, the first.")
    ] = None,
) -> None:
    """Print SQL for a least-privilege role."""
    settings = start(needs_database=False)
    if role is None:
        role = "queue_doctor_writer" if write else "queue_doctor"
    try:
        role, schema = check_name(role), check_name(schema) if schema else settings.schema_
    except ValueError as error:
        raise BadArgumentError(f"--role and --schema take a name, and {error}.") from None
    backend = backend or settings.backend
    if entry := settings.config.databases.get(database or ""):
        backend, schema = backend or entry.backend, schema or entry.schema_
    chosen = next((each for each in BACKENDS if backend in (None, each.name)), None)
    if chosen is None:
        raise BadArgumentError(f"--backend takes one of: {', '.join(each.name for each in BACKENDS)}.")
    found = asyncio.run(_find_schemas(settings.model_copy(update={"schema_": schema, "backend": backend}), database))
    if not found:
        found = [(each.table.schema, MappedTable(each)) for each in settings.config.tables if each.database == database]
    if not found and not chosen.usual_schema:
        raise BadArgumentError(
            "No home-made job table was found. Set QUEUE_DOCTOR_DATABASE_URL to any role that can connect, or "
            "QUEUE_DOCTOR_CONFIG to a file with the table's block, which `queue-doctor map` drafts."
        )
    if not found and not backend and schema:
        chosen = next((each for each in BACKENDS if each.usual_schema == schema), chosen)
    print(grants_sql(role, found or [(schema or chosen.usual_schema, chosen)], with_stats=stats, to_write=write))


@app.command()
def token() -> None:
    """Print a new token. Its SHA-256 goes to stderr."""
    made = new_token()
    print(made)
    print(f"sha256: {digest(made)}", file=sys.stderr)


@app.command()
def explain(
    rule: Annotated[str | None, typer.Argument(help="A rule's name. Without it, all are listed.")] = None,
) -> None:
    """Print a rule's page."""
    if rule is None:
        terminal, width = Terminal(), max(len(each.name) for each in RULES) + 2
        for each in RULES:
            terminal.say(each.headline, lead=each.name.ljust(width), lead_style="bold")
    elif sys.stdout.isatty():
        Console().print(Markdown(find_rule(rule).page))
    else:
        print(find_rule(rule).page, end="")


async def _find_schemas(settings: Settings, database: str | None) -> list[tuple[str, Backend]]:
    """Empty where the database cannot be read, as is usual before the role exists."""
    async with Doctor(settings) as doctor:
        names = [each.name for each in doctor.databases]
        if database and database not in names:
            raise BadArgumentError(f"--database takes one of: {', '.join(names) or 'none, as no database is set'}.")
        surveys = [each for each in await doctor.survey() if database in (None, each.database.name)]
        return [(source.schema, source.backend) for survey in surveys[:1] for source in survey.sources]


def main() -> None:
    # A job's text must not crash a terminal that cannot show it.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Python exits 1 on a crash and typer 2 on a usage error, which would read as "warning" and "critical".
    try:
        sys.exit(app(standalone_mode=False))
    except DoctorError as error:
        print(error, file=sys.stderr)
    except typer.TyperException as error:
        print(f"{error.format_message()}\nSee `queue-doctor --help`.", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    sys.exit(COULD_NOT_RUN)
