import asyncio
import math
import shlex

from queue_doctor import __version__
from queue_doctor.backends.table.candidates import find_candidates
from queue_doctor.db.driver_errors import row_security_fix
from queue_doctor.diagnosis.cost import Cost, rest_after
from queue_doctor.diagnosis.coverage import why_not
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.diagnosis.selection import select
from queue_doctor.diagnosis.sources import Discovery, Source, UnreadableSource
from queue_doctor.model.errors import ReadError
from queue_doctor.model.server_info import (
    CapabilityInfo,
    DatabaseInfo,
    DiagnosisCost,
    HistoryInfo,
    IndexInfo,
    Limits,
    PossibleQueue,
    ReadCost,
    ReadOnlyGuarantees,
    ServerInfo,
    SourceInfo,
)
from queue_doctor.model.thresholds import Thresholds
from queue_doctor.rules import RULES
from queue_doctor.text import prose
from queue_doctor.text.untrusted import printable
from queue_doctor.tools.arguments import SourceArguments
from queue_doctor.tools.fitting import fits, largest_that_fits, left_out
from queue_doctor.tools.tool import Context, tool

_MOST_POSSIBLE_QUEUES = 10


@tool("Server info", route="info")
async def server_info(context: Context, arguments: SourceArguments) -> ServerInfo:
    """What queue-doctor is connected to and what it can see there: schemas, versions, capabilities,
    limitations and the thresholds in force. Use it when another tool fails or reports something as unchecked;
    it answers even when the database does not."""
    settings = context.doctor.settings
    surveys = await context.doctor.survey(arguments.source)
    if arguments.source and any(survey.catalog for survey in surveys):
        select(surveys, arguments.source)
    sources = []
    for survey in surveys:
        database = survey.database.name
        sources += [
            await _source(source, database, context)
            for source in survey.sources
            if arguments.source in (None, source.name)
        ]
        sources += [
            _unreadable_source(obstacle.source, obstacle, database)
            for obstacle in survey.obstacles
            if obstacle.source and survey.catalog and arguments.source in (None, obstacle.source)
        ]
    databases = [await _database(survey, context) for survey in surveys]
    whole = ServerInfo(
        version=__version__,
        ready=not any(database.problems for database in databases) and not any(source.problems for source in sources),
        databases=databases,
        sources=sources,
        thresholds=settings.thresholds.model_dump(),
        overridden_thresholds=sorted(
            str(Thresholds.model_fields[name].alias) for name in settings.thresholds.model_fields_set
        ),
        queue_thresholds=[entry.model_dump(exclude_unset=True) for entry in settings.config.thresholds]
        if context.scope.is_everything
        else None,
        log_service=context.doctor.logs.service.name if context.doctor.logs else None,
        disabled_rules=list(settings.disabled_rules),
        payloads=settings.payloads,
        limits=Limits(
            statement_timeout_ms=settings.statement_timeout_ms,
            deadline_seconds=settings.deadline_seconds,
            max_rows=settings.max_rows,
        ),
        history=HistoryInfo(
            file=printable(str(settings.history)) if settings.history else None,
            problem=await asyncio.to_thread(context.doctor.history.store.check),
        ),
    )
    return whole if fits(whole, context.budget) else _shortened(whole, context.budget)


def _shortened(info: ServerInfo, budget: int | None) -> ServerInfo:
    """What has a problem is the last to be left out."""
    databases = sorted(info.databases, key=lambda database: not database.problems)
    sources = sorted(info.sources, key=lambda source: not source.problems)
    overrides = info.queue_thresholds
    lengths = {"databases": len(databases), "sources": len(sources), "queueThresholds": len(overrides or ())}
    notes = []
    if len(sources) > 1:
        no_details: dict[str, object] = {"rules": {}, "tools": {}, "capabilities": [], "limitations": []}
        sources = [source.model_copy(update=no_details) for source in sources]
        notes.append(
            "The rules, tools, capabilities and limitations of each source are left out. Pass source for them."
        )

    def answer_of(count: int) -> ServerInfo:
        note = left_out(
            {name: length - count for name, length in lengths.items()}, "`queue-doctor check` prints them all."
        )
        return info.model_copy(
            update={
                "databases": databases[:count],
                "sources": sources[:count],
                "queue_thresholds": overrides and overrides[:count],
                "left_out": " ".join(filter(None, [*notes, note])) or None,
            }
        )

    return largest_that_fits(answer_of, max(lengths.values()), budget)


def _cost(cost: Cost, refresh_seconds: float) -> DiagnosisCost:
    slowest = max(cost.reads, key=lambda read: read.seconds)
    return DiagnosisCost(
        at=cost.at,
        seconds=round(cost.seconds, 3),
        statements=len(cost.reads),
        slowest=ReadCost(read=slowest.purpose, seconds=round(slowest.seconds, 3), timed_out=slowest.timed_out),
        refresh_seconds=round(max(refresh_seconds, rest_after([cost])), 1),
    )


async def _database(survey: Discovery, context: Context) -> DatabaseInfo:
    doctor = context.doctor
    catalog, transport = survey.catalog, survey.database.transport
    problems = {str(obstacle.error) for obstacle in survey.obstacles if obstacle.source is None or not catalog}
    cost = doctor.costs.last.get(survey.database.name)
    info = DatabaseInfo(
        last_diagnosis=_cost(cost, doctor.settings.refresh_seconds) if cost else None,
        name=survey.database.name,
        address=transport.address,
        transport=transport.kind,
        connected=catalog is not None,
        limitations=list(transport.limitations),
        problems=sorted(problems),
    )
    if catalog is None:
        return info
    tables = [table for source in survey.sources for table in catalog.schemas[source.schema].tables.values()]
    can_write = catalog.superuser or any(table.writable for table in tables)
    is_known = bool(tables) and all(table.writable is not None for table in tables)
    lag = catalog.replay_lag_seconds
    return info.model_copy(
        update={
            "possible_queues": await _possible_queues(survey, doctor) if context.scope.is_everything else None,
            "server_version": catalog.server_version,
            "role": catalog.role,
            "standby": catalog.standby,
            "replay_lag_seconds": round(lag, 1) if catalog.standby and math.isfinite(lag) else None,
            "read_only": ReadOnlyGuarantees(
                transaction=catalog.transaction_read_only,
                connection=catalog.connection_read_only,
                role=not can_write if is_known or can_write else None,
            ),
        }
    )


async def _possible_queues(survey: Discovery, doctor: Doctor) -> list[PossibleQueue] | None:
    try:
        found = await find_candidates(survey.reader)
    except ReadError:
        return None
    known = [(each.schema, each.backend) for each in survey.database.seen.values()]
    flag = "" if survey.database.name == doctor.databases[0].name else f" --database {survey.database.name}"
    unknown = [
        each
        for each in found
        if each.table.schema not in doctor.settings.ignore_schemas
        and not any(schema == each.table.schema and backend.has_table(each.table.name) for schema, backend in known)
    ]
    return [
        PossibleQueue(
            table=prose.name(str(each.table)),
            columns=[prose.name(column) for column in each.columns],
            command=f"queue-doctor map {shlex.quote(printable(str(each.table)))}{flag}",
        )
        for each in unknown[:_MOST_POSSIBLE_QUEUES]
    ]


async def _source(source: Source, database: str, context: Context) -> SourceInfo:
    # The registry imports this module.
    from queue_doctor.tools import TOOLS

    problems = _missing_access(source)
    version = None
    try:
        version = await source.installation.read_version(source.reader)
        problems += await source.installation.read_problems(source.reader)
    except ReadError as error:
        problems = problems or [str(error)]
    verified, version_note = None, None
    if version is not None and source.backend.verified_versions:
        verified, version_note = version in source.backend.verified_versions, _version_note(source, version)
    has_logs = bool(context.doctor.logs or source.installation.system.logs)
    index = source.installation.system.helpful_index
    return SourceInfo(
        name=source.name,
        helpful_index=IndexInfo(sql=index.sql, effect=index.effect) if index else None,
        database=database,
        schema_=source.schema,
        backend=source.backend.name,
        dialect=source.installation.system.dialect,
        schema_version=version,
        verified=verified,
        version_note=version_note,
        verified_against=source.backend.verified_against,
        rules={rule.name: why_not(rule, source.backend) or "yes" for rule in RULES},
        tools={
            each.name: each.is_served_by(source.backend) and (has_logs or each.name != "get_job_logs") for each in TOOLS
        },
        capabilities=[CapabilityInfo(**vars(capability)) for capability in source.installation.system.capabilities],
        limitations=list(source.backend.limitations),
        problems=problems,
    )


def _missing_access(source: Source) -> list[str]:
    tables = source.catalog.schemas[source.schema].tables
    needed = {f"{prose.name(source.schema)}.{name}": tables[name] for name in source.backend.tables if name in tables}
    problems = []
    if denied := [name for name, table in needed.items() if not table.readable]:
        problems.append(
            f"The role cannot read {prose.listing(denied)}. `queue-doctor grants` prints the grants that are needed."
        )
    if hidden := [name for name, table in needed.items() if table.row_security]:
        problems.append(
            f"Row-level security can hide rows of {prose.listing(hidden)} from the role. "
            + row_security_fix(is_view=needed[hidden[0]].is_view)
        )
    return problems


def _version_note(source: Source, version: int) -> str:
    verified = source.backend.verified_versions
    if version in verified:
        return f"Verified against {source.backend.title} {verified[version]}."
    relation = "Newer than verified" if version > max(verified) else "Not verified"
    return f"{relation}, but it has every column that is read. Verified releases: {prose.listing(verified.values())}."


def _unreadable_source(name: str, obstacle: UnreadableSource, database: str) -> SourceInfo:
    return SourceInfo(
        name=name,
        database=database,
        schema_=obstacle.schema,
        backend=obstacle.backend.name if obstacle.backend else None,
        dialect=obstacle.dialect,
        verified=False if obstacle.backend else None,
        capabilities=[],
        limitations=[],
        problems=[str(obstacle.error)],
    )
