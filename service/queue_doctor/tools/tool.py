"""What a tool is. Its function's name, docstring and annotations are its public description."""

import asyncio
import inspect
import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar, get_type_hints

from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from queue_doctor.actions.result import ActionResult
from queue_doctor.backends.backend import Backend, Records
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.logs.audit import CallRecord
from queue_doctor.model.callers import PERMISSION_BY_ACTION, READ, Caller
from queue_doctor.model.changes import Action
from queue_doctor.model.errors import (
    BadArgumentError,
    ForbiddenError,
    NotFoundError,
    describe_mistakes,
)
from queue_doctor.model.patterns import QueuePatterns
from queue_doctor.model.snapshot import Section
from queue_doctor.model.wire import Input, Output
from queue_doctor.text import prose
from queue_doctor.tools.arguments import SourceArguments
from queue_doctor.tools.fitting import ANSWER_BYTES
from queue_doctor.tools.recording import open_record, record_answer, record_failure

ArgumentsT = TypeVar("ArgumentsT", bound=Input)
ResultT = TypeVar("ResultT", bound=Output)


@dataclass(frozen=True)
class Context:
    doctor: Doctor
    caller: Caller = field(default_factory=Caller)
    budget: int | None = ANSWER_BYTES
    """The tokens that an answer may take. None where a person reads it."""
    is_audited: bool = field(default=True, kw_only=True)
    """False for a command that a person runs, which no budget holds back either. An action is recorded regardless."""
    is_polling: bool = field(default=False, kw_only=True)
    """Whether the caller has lately called the tool in hand."""
    record: CallRecord | None = field(default=None, kw_only=True)
    """The audit record of the call in hand."""

    @property
    def scope(self) -> QueuePatterns:
        return self.caller.scope

    def new_record(self, tool_name: str, arguments: object) -> CallRecord:
        return open_record(self.doctor.settings, self.caller, tool_name, arguments)

    def cap(self, limit: int) -> int:
        return min(limit, self.doctor.settings.max_rows)

    def budget_for(self, arguments: SourceArguments) -> int | None:
        """A caller who gives a limit gets that many, whatever their size."""
        return None if arguments.has_limit else self.budget


class _OpenSchema(GenerateJsonSchema):
    """Enumerations may grow, and a client that holds an older schema must still accept the answer."""

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        return {"type": "string", "examples": [member.value for member in schema["members"]]}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


@dataclass(frozen=True)
class Tool(Generic[ArgumentsT, ResultT]):
    name: str
    title: str
    route: str | None
    """The tool's GET route, under /api/v1/. An action has none."""
    description: str
    arguments: type[ArgumentsT]
    result: type[ResultT]
    handler: Callable[[Context, ArgumentsT], Coroutine[Any, Any, ResultT]]
    needs_records: Records | None = None
    needs_section: type[Section] | None = None
    permission: str | None = READ
    """None for a tool that any token may call."""
    takes_own_turn: bool = False
    """True for a tool that has something better than a refusal for a caller who is past the database's budget."""
    usual_calls: int = 1
    """How often in a minute a caller who is not polling may well call it."""
    action: Action | None = None
    is_destructive: bool = False
    is_idempotent: bool = True

    def is_served_by(self, backend: Backend) -> bool:
        if self.action:
            return backend.operator is not None and self.action not in backend.operator.cannot
        has_records = self.needs_records is None or self.needs_records in backend.records
        return has_records and (self.needs_section is None or self.needs_section in backend.sections)

    def is_open_to(self, caller: Caller) -> bool:
        if self.action:
            return caller.may_take(self.name)
        return self.permission is None or self.permission in caller.permissions

    async def call(self, context: Context, arguments: object) -> ResultT:
        if self.action:
            # Never shared with an equal call, and never left half done or unrecorded because its caller has gone.
            answer: ResultT = await context.doctor.shared_work.join(
                object(), lambda: self._recorded(context, arguments)
            )
            return answer
        return await (self._recorded if context.is_audited else self._checked)(context, arguments)

    async def _recorded(self, context: Context, arguments: object) -> ResultT:
        record = context.new_record(self.name, arguments)
        try:
            answer = await self._checked(replace(context, record=record), arguments)
        except BaseException as error:
            await record_failure(record, error)
            raise
        await record_answer(record, answer)
        return answer

    async def _checked(self, context: Context, arguments: object) -> ResultT:
        if self.action and not context.doctor.settings.can_write:
            raise NotFoundError(
                f'There is no tool "{self.name}": writes are off. They need QUEUE_DOCTOR_ALLOW_WRITES and '
                "QUEUE_DOCTOR_WRITE_DATABASE_URL, or a database's writeUrl in the config file."
            )
        if not self.is_open_to(context.caller):
            who = f'The token "{context.caller.name}"' if context.is_audited else "QUEUE_DOCTOR_ACTIONS"
            raise ForbiddenError(f'{who} lacks the permission "{self.permission}".')
        if not isinstance(arguments, dict):
            raise BadArgumentError("The arguments must be a JSON object, such as {}.")
        # Models often send null for an argument that they mean to leave out.
        known = {field.alias for field in self.arguments.model_fields.values()}
        given = {key: value for key, value in arguments.items() if value is not None or key not in known}
        try:
            checked = self.arguments.model_validate(given)
        except ValidationError as error:
            raise BadArgumentError(" ".join(describe_mistakes(error, self.arguments, "argument")[:10])) from None
        polling = context.doctor.polling
        if self.action:
            result = await self.handler(context, checked)
            polling.note_change(context.caller.name)
            if isinstance(result, ActionResult) and not result.dry_run:
                # The fields that a summary points to are not kept.
                outcome = re.sub(r": see \w+\.", ".", result.summary)
                summary = f'{self.name} by "{prose.name(context.caller.name)}": {outcome}'
                await asyncio.to_thread(context.doctor.history.note_action, result.source, result.queue, summary)
            return result
        context = replace(context, is_polling=polling.note_call(context.caller.name, self.name, self.usual_calls))
        question = (self.name, context.caller, context.budget, checked.model_dump_json(exclude_unset=True))
        answer: ResultT = await context.doctor.shared_work.join(question, lambda: self._in_turn(context, checked))
        return answer

    async def _in_turn(self, context: Context, arguments: ArgumentsT) -> ResultT:
        if self.takes_own_turn or self.permission != READ or not context.is_audited:
            return await self.handler(context, arguments)
        source = arguments.source if isinstance(arguments, SourceArguments) else None
        async with context.doctor.turn(source, is_polling=context.is_polling):
            return await self.handler(context, arguments)

    @cached_property
    def wire_form(self) -> dict[str, Any]:
        """In MCP's wire format."""
        return {
            "name": self.name,
            "title": self.title,
            "description": self.description,
            "inputSchema": self.arguments.model_json_schema(schema_generator=_OpenSchema),
            "outputSchema": self.result.model_json_schema(mode="serialization", schema_generator=_OpenSchema),
            "annotations": {
                "readOnlyHint": self.action is None,
                "destructiveHint": self.is_destructive,
                "idempotentHint": self.is_idempotent,
                "openWorldHint": False,
            },
        }


AnyTool = Tool[Any, Any]


def tool(
    title: str,
    *,
    route: str | None,
    needs_records: Records | None = None,
    needs_section: type[Section] | None = None,
    permission: str | None = READ,
    takes_own_turn: bool = False,
    usual_calls: int = 1,
) -> Callable[[Callable[[Context, ArgumentsT], Coroutine[Any, Any, ResultT]]], Tool[ArgumentsT, ResultT]]:
    def declare(handler: Callable[[Context, ArgumentsT], Coroutine[Any, Any, ResultT]]) -> Tool[ArgumentsT, ResultT]:
        hints = get_type_hints(handler)
        description = " ".join((inspect.getdoc(handler) or "").split())
        return Tool(
            handler.__name__,
            title,
            route,
            description,
            hints["arguments"],
            hints["return"],
            handler,
            needs_records,
            needs_section,
            permission,
            takes_own_turn,
            usual_calls,
        )

    return declare


def action(
    title: str, does: Action, *, is_destructive: bool = False, is_idempotent: bool = False
) -> Callable[[Callable[[Context, ArgumentsT], Coroutine[Any, Any, ResultT]]], Tool[ArgumentsT, ResultT]]:
    def declare(handler: Callable[[Context, ArgumentsT], Coroutine[Any, Any, ResultT]]) -> Tool[ArgumentsT, ResultT]:
        declared = tool(title, route=None, permission=PERMISSION_BY_ACTION[handler.__name__])(handler)
        return replace(declared, action=does, is_destructive=is_destructive, is_idempotent=is_idempotent)

    return declare
