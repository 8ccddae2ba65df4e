"""The `queue-doctor` command. Each of its commands imports what it needs, so that help and completion are quick."""

import signal
import sys
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from queue_doctor import __version__
from queue_doctor.cli import COULD_NOT_RUN
from queue_doctor.cli.tool_commands import add_tool_commands

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Queue = Annotated[str | None, typer.Option(help="Only this queue.")]
Database = Annotated[str | None, typer.Option(help="A database of the config file. By default, the first.")]
Source = Annotated[str | None, typer.Option(help="Only this source.")]

app = typer.Typer(
    help="What is wrong with a PostgreSQL job queue, why, and the safest way out. "
    "Set QUEUE_DOCTOR_DATABASE_URL, or QUEUE_DOCTOR_URL and QUEUE_DOCTOR_TOKEN to ask a running service.",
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
    finding: Annotated[str | None, typer.Argument(metavar="[ID]", help="Print only this finding, in full.")] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Print every finding in full, and all that is unchecked.")
    ] = False,
    form: Annotated[
        Format | None, typer.Option("--format", help="By default, text. markdown suits a ticket or a mail.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    queue: Queue = None,
    rule: Annotated[str | None, typer.Option(help="Only this rule.")] = None,
    source: Source = None,
    window_hours: Annotated[float, typer.Option(help="How far back to look.")] = 24,
    limit: Annotated[
        int | None,
        typer.Option(help="The most findings. In Markdown 20 by default, and in JSON fewer if they are long."),
    ] = None,
) -> int:
    """Say what is wrong, why, and what to do.

    Exits 0 if healthy, 1 for a warning, 2 if critical, and 3 if unknown or it could not run.
    """
    from queue_doctor.cli.diagnose import run_diagnose

    if as_json and form not in (None, Format.JSON):
        raise typer.BadParameter(f"--json and --format {form} ask for different things. Give one.")
    arguments = {"queue": queue, "rule": rule, "source": source, "windowHours": window_hours, "limit": limit}
    return run_diagnose(arguments, Format.JSON if as_json else form or Format.TEXT, finding, is_full=full)


@app.command()
def watch(
    queue: Queue = None,
    source: Source = None,
    interval: Annotated[float, typer.Option(min=1, help="Seconds between looks, or more if one is slow.")] = 15,
) -> None:
    """Keep the overview live, until Ctrl-C."""
    import asyncio

    from queue_doctor.cli import diagnose

    asyncio.run(diagnose.watch({"queue": queue, "source": source}, interval))


@app.command()
def check(as_json: AsJson = False) -> int:
    """Try the settings, connection and grants.

    Exits 0 if ready, and 3 if not.
    """
    from queue_doctor.cli.calls import call_once, print_json
    from queue_doctor.cli.render_info import render_info
    from queue_doctor.cli.terminal import Terminal
    from queue_doctor.model.server_info import ServerInfo

    info = call_once("server_info", {})
    if as_json:
        print_json(info)
    else:
        render_info(ServerInfo.model_validate(info), Terminal())
    return 0 if info["ready"] else COULD_NOT_RUN


@app.command("map")
def map_table(
    table: Annotated[str, typer.Argument(metavar="SCHEMA.TABLE", help="A table or a view that holds jobs.")],
    database: Database = None,
) -> None:
    """Draft the block for a job table of your own."""
    import asyncio

    from queue_doctor.cli.map_table import print_draft

    asyncio.run(print_draft(table, database))


@app.command()
def serve(
    stay_up: Annotated[
        bool, typer.Option("--stay-up", help="With bad settings, answer 503 until they are fixed, instead of exiting.")
    ] = False,
) -> None:
    """Run the service. Needs QUEUE_DOCTOR_TOKEN."""
    from queue_doctor.api import server, staying_up
    from queue_doctor.cli.startup import start, start_logging
    from queue_doctor.model.errors import SettingsError
    from queue_doctor.settings.load import load_settings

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
    database: Database = None,
) -> None:
    """Print SQL for a least-privilege role."""
    from queue_doctor.cli.grants import print_grants

    print_grants(role, backend, schema, database, stats=stats, write=write)


@app.command()
def token() -> None:
    """Print a new token. Its SHA-256 goes to stderr."""
    from queue_doctor.model.callers import digest, new_token

    made = new_token()
    print(made)
    print(f"sha256: {digest(made)}", file=sys.stderr)


@app.command()
def explain(
    rule: Annotated[str | None, typer.Argument(help="A rule's name. Without it, all are listed.")] = None,
) -> None:
    """Print a rule's page."""
    from rich.console import Console
    from rich.markdown import Markdown

    from queue_doctor.cli.terminal import Terminal
    from queue_doctor.rules import RULES, find_rule

    if rule is None:
        terminal, width = Terminal(), max(len(each.name) for each in RULES) + 2
        for each in RULES:
            terminal.say(each.headline, lead=each.name.ljust(width), lead_style="bold")
    elif sys.stdout.isatty():
        Console().print(Markdown(find_rule(rule).page))
    else:
        print(find_rule(rule).page, end="")


add_tool_commands(app)


def main() -> None:
    # A job's text must not crash a terminal that cannot show it.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Python exits 1 on a crash and typer 2 on a usage error, which would read as "warning" and "critical".
    try:
        sys.exit(app(standalone_mode=False))
    except typer.TyperException as error:
        print(f"{error.format_message()}\nSee `queue-doctor --help`.", file=sys.stderr)
    except Exception as error:
        import traceback

        from queue_doctor.model.errors import DoctorError

        print(error if isinstance(error, DoctorError) else traceback.format_exc(), file=sys.stderr)
    sys.exit(COULD_NOT_RUN)
