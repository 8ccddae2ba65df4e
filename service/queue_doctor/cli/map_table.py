"""The `map` command, which drafts the config file's block for a home-made job table."""

import sys

from queue_doctor.backends.table.catalog import find_table
from queue_doctor.backends.table.draft import draft_block
from queue_doctor.backends.table.mapping import parse_table_name
from queue_doctor.backends.table.profile import read_profile
from queue_doctor.cli.startup import start
from queue_doctor.db.catalog import catalog_query, parse_catalog
from queue_doctor.diagnosis.databases import database_named
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.errors import BadArgumentError
from queue_doctor.text import prose


async def print_draft(table: str, database: str | None) -> None:
    settings = start()
    try:
        typed = parse_table_name(table)
    except ValueError as error:
        raise BadArgumentError(f"{prose.sentence(str(error))}.") from None
    async with Doctor(settings) as doctor:
        reader = doctor.reader_for(database_named(doctor.databases, database))
        name = await find_table(reader, typed)
        catalog = parse_catalog(await reader.row(catalog_query([name.name])))
        reader.holds_raw_bytes = catalog.holds_raw_bytes
        block = draft_block(await read_profile(reader, catalog, name), database)
    print(block)
    for question in block.questions:
        print(f"To do: {question}", file=sys.stderr)
    print("Add the block to the file that QUEUE_DOCTOR_CONFIG names, and run `queue-doctor check`.", file=sys.stderr)
