"""The environment variables. A field's name, in capitals after the prefix, is its variable."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from queue_doctor.db.address import Address
from queue_doctor.model.thresholds import Thresholds
from queue_doctor.settings import values
from queue_doctor.settings.config_file import Config, read_config

PREFIX = "QUEUE_DOCTOR_"


class WriteUrl(NamedTuple):
    address: Address
    setting: str
    """Where it was given, for messages."""


class Settings(BaseModel):
    """A field that is kept out of the repr is a secret, and has a `_FILE` form."""

    model_config = ConfigDict(
        alias_generator=lambda name: PREFIX + name.upper().rstrip("_"),
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
        frozen=True,
    )

    database_url: values.DatabaseUrl | None = Field(default=None, repr=False)
    """The database to watch; by default the unprefixed `DATABASE_URL`. As applications write it: `postgres://`,
    key=value, `postgresql+psycopg://`, with Prisma's options, or `sslmode=no-verify`."""
    http_sql_url: values.UrlForTokens | None = None
    """Read through this admin SQL endpoint instead. It wins over the database URL."""
    http_sql_token: values.HeaderValue | None = Field(default=None, repr=False)
    """That endpoint's token."""
    config: Annotated[Config, PlainValidator(read_config)] = Config()
    """The path of a [config file](config-file.md): several databases, named tokens, thresholds per queue, silences."""
    backend: values.BackendName | None = None
    """Look only for this queue system, in its usual schema unless one is set. By default all are detected."""
    schema_: values.SchemaName | None = None
    """Look only in this schema."""
    ignore_schemas: Annotated[tuple[str, ...], values.CommaSeparated] = ()
    """Comma-separated schemas to pass over."""
    statement_timeout_ms: int = Field(default=5000, ge=100, le=120_000)
    """For each read, from 100 to 120000."""
    deadline_seconds: float = Field(default=20, gt=0, le=120)
    """For a whole answer, up to 120. What is unfinished by then is reported as unchecked."""
    max_rows: int = Field(default=500, ge=1, le=10_000)
    """The longest list in an answer, from 1 to 10000. It never limits a count, or which queues are diagnosed."""
    thresholds: values.ThresholdsJson = Thresholds()
    """A JSON object. Only the keys given change."""
    disabled_rules: Annotated[tuple[values.RuleName, ...], values.CommaSeparated] = ()
    """Comma-separated rules to list as unchecked instead of running."""
    payloads: Literal["redacted", "full", "hidden"] = "redacted"
    """How `job_detail` shows a payload: `redacted` masks secrets and personal data, `full` does not, and `hidden`
    reads neither payload nor output. Error messages are always shown, and always masked."""
    log_level: Annotated[Literal["debug", "info", "warn", "error", "silent"], BeforeValidator(str.lower)] = "info"
    """`debug`, `info`, `warn`, `error` or `silent`. Logs go to stderr."""
    listen: values.ListenAddress = values.Listen("127.0.0.1", 8642)
    """Where the service listens."""
    token: Annotated[tuple[values.Token, ...], values.CommaSeparated] = Field(default=(), repr=False)
    """Bearer tokens that may read, comma-separated for rotation."""
    tls_cert: values.ExistingFile | None = None
    """A PEM certificate chain, for HTTPS without a proxy."""
    tls_key: values.ExistingFile | None = None
    """Its private key."""
    queen_metrics_urls: Annotated[tuple[values.Url, ...], values.CommaSeparated] = ()
    """Comma-separated `/metrics/prometheus` addresses of Queen's brokers. Without them, `spool-degraded` is
    unchecked."""
    refresh_seconds: float = Field(default=60, ge=1, le=86_400)
    """How often the diagnosis behind `/metrics` is renewed. After a slow one the pause is longer, so that refreshing
    takes at most 5% of one database core."""
    history: values.FileToKeep = None
    """A file for the [history](history.md), which is otherwise kept in memory and lost at a restart."""
    metrics_open: bool = False
    """Serve `/metrics` without a token. It names queues."""
    sql_token: values.SqlToken | None = Field(default=None, repr=False)
    """Turns on [`/api/admin/sql`](admin-sql.md), which no other token opens. At least 32 characters."""
    sql_database_url: values.DatabaseUrl | None = Field(default=None, repr=False)
    """A role of its own for that endpoint. By default, the database URL."""
    allow_writes: bool = False
    """With a write URL, here or in the config file, turns on [actions](actions.md)."""
    write_database_url: values.DatabaseUrl | None = Field(default=None, repr=False)
    """The role from `queue-doctor grants --write`, on the primary of one database. Only actions use it."""
    actions: Annotated[tuple[values.ActionName, ...], values.CommaSeparated] = ()
    """The comma-separated actions, or permissions, that the commands and `mcp-queue-doctor` may use with no token."""
    audit_log: values.WritableFile | None = None
    """A file to append the record of tool calls to. By default it goes to stderr, whatever the log level."""
    axiom_token: values.HeaderValue | None = Field(default=None, repr=False)
    """With the dataset, quotes [log lines](logs.md) from Axiom."""
    axiom_dataset: values.LogField | None = None
    """The dataset that holds the workers' logs."""
    axiom_org_id: values.HeaderValue | None = None
    """Needed with a personal token."""
    axiom_queue_field: values.LogField = "job"
    """The field that holds the queue's name."""
    axiom_url: values.UrlForTokens = "https://api.axiom.co/v1/datasets/_apl"
    """The query endpoint. Regional hosts use the path `/v1/query/_apl`."""
    loki_url: values.Url | None = None
    """Quotes [log lines](logs.md) from the Loki at this base address."""
    loki_token: values.HeaderValue | None = Field(default=None, repr=False)
    """A bearer token, or with a user, the password."""
    loki_user: values.HeaderValue | None = None
    """For Basic authentication, as Grafana Cloud uses."""
    loki_org_id: values.HeaderValue | None = None
    """The tenant."""
    loki_selector: values.StreamSelector | None = None
    """The workers' streams, such as `{app="worker"}`, where the queue's name is not a stream label."""
    loki_queue_field: values.LogField | None = None
    """The stream label that holds the queue's name, `job` by default. With a selector: the JSON field that holds it,
    and by default any line that contains the name."""

    @property
    def can_write(self) -> bool:
        return bool(self.write_urls)

    @property
    def write_urls(self) -> dict[str, WriteUrl]:
        """By the name of its database. A database that is not here has no actions."""
        if not self.allow_writes:
            return {}
        urls = {
            name: WriteUrl(entry.write_url, f"The write URL of [databases.{name}]")
            for name, entry in self.config.databases.items()
            if entry.write_url
        }
        if self.write_database_url and (name := self.database_of_write_variable):
            urls.setdefault(name, WriteUrl(self.write_database_url, f"{PREFIX}WRITE_DATABASE_URL"))
        return urls

    @property
    def database_of_write_variable(self) -> str | None:
        """The one database that WRITE_DATABASE_URL is for: that at the same address, the default, or the only one."""
        read_urls: dict[str, Address | None] = {name: entry.url for name, entry in self.config.databases.items()}
        if self.database_url or self.http_sql_url:
            read_urls = {"default": self.database_url, **read_urls}
        place = _place(self.write_database_url)
        same = [name for name, url in read_urls.items() if _place(url) == place]
        candidates = same or list(read_urls)
        if "default" in candidates or not candidates:
            return "default"
        return candidates[0] if len(candidates) == 1 else None


def _place(address: Address | None) -> tuple[str | None, ...]:
    options = address.options if address else {}
    return options.get("host"), options.get("port", "5432"), options.get("dbname")
