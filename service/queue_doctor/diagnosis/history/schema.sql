-- Format 2. Times are seconds since the epoch, by the clock of the database that is watched.

CREATE TABLE sources (
    name TEXT PRIMARY KEY,
    first_seen_at REAL NOT NULL,
    seen_at REAL NOT NULL
);

CREATE TABLE queues (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    source TEXT NOT NULL,
    name TEXT NOT NULL,
    settings TEXT,
    UNIQUE (source, name)
);

-- The hour comes first, so that a refresh writes, and pruning deletes, only neighbouring pages.
CREATE TABLE hours (
    hour INTEGER NOT NULL,
    queue INTEGER NOT NULL,
    arrived REAL NOT NULL,
    completed REAL NOT NULL,
    failed REAL NOT NULL,
    restarts REAL NOT NULL,
    timed REAL NOT NULL,
    busy REAL NOT NULL,
    log_busy REAL NOT NULL,
    longest_run REAL NOT NULL,
    longest_wait REAL NOT NULL,
    longest_stop REAL NOT NULL,
    longest_silence REAL NOT NULL,
    retrying REAL NOT NULL,
    PRIMARY KEY (hour, queue)
) WITHOUT ROWID;

-- The findings that have not ended. `told` is JSON: the stage of the whole finding, and an object with that of each
-- queue. A stage is [since, severity, worst severity, ongoing, last sign at, summary], and may go on with
-- [jobs, wait, error, id of its cause].
CREATE TABLE findings (
    id TEXT PRIMARY KEY,
    source TEXT NOT NULL,
    rule TEXT NOT NULL,
    seen_at REAL NOT NULL,
    told TEXT NOT NULL
);

-- `error` is a digest. `subject` is JSON: what the id of the storm's finding is made from.
CREATE TABLE failed_work (
    source TEXT NOT NULL,
    queue TEXT NOT NULL,
    error TEXT NOT NULL,
    since REAL NOT NULL,
    until REAL NOT NULL,
    jobs INTEGER NOT NULL,
    subject TEXT NOT NULL,
    PRIMARY KEY (source, queue, error)
);

CREATE TABLE workers (
    source TEXT NOT NULL,
    name TEXT NOT NULL,
    queues TEXT NOT NULL,
    seen_at REAL NOT NULL,
    is_alive INTEGER NOT NULL,
    PRIMARY KEY (source, name)
);

-- An event of several queues has one row with no queue, and one for each queue that is marked as a part.
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    source TEXT NOT NULL,
    kind TEXT NOT NULL,
    summary TEXT NOT NULL,
    queue TEXT,
    is_part INTEGER NOT NULL,
    has_parts INTEGER NOT NULL,
    finding_id TEXT,
    jobs INTEGER,
    wait_seconds INTEGER,
    error TEXT,
    cause_id TEXT
);
CREATE INDEX events_by_time ON events (at);
