-- The current schema. A new ledger begins with it, and a test holds the migrations to the same result.
-- Times are milliseconds since 1970.

CREATE TABLE identity (id TEXT NOT NULL) STRICT;
INSERT INTO identity VALUES (lower(hex(randomblob(8))));

CREATE TABLE jobs (
    pool           TEXT NOT NULL,
    id             TEXT NOT NULL,
    fingerprint    BLOB NOT NULL,
    stage          INTEGER NOT NULL, -- 0 attempting, 1 filled, 2 decided, 3 sealed
    updated_at     INTEGER NOT NULL,
    record         TEXT NOT NULL,    -- job/record.rs, as JSON
    report         BLOB NOT NULL,    -- the event's data; once sealed, the whole event
    waiting_for    TEXT AS (iif(stage < 2 AND record ->> '$.is_waiting', record ->> '$.wait.reason', NULL)),
    container_id   TEXT AS (record ->> '$.container.id'),
    container_name TEXT AS (record ->> '$.container.name'),
    PRIMARY KEY (pool, id)
) STRICT;

CREATE INDEX jobs_by_stage ON jobs (pool, stage, updated_at);
CREATE INDEX jobs_waiting ON jobs (pool, waiting_for, updated_at) WHERE waiting_for IS NOT NULL;
CREATE INDEX jobs_with_containers ON jobs (pool, container_name, container_id)
WHERE stage < 3 AND container_id IS NOT NULL;

CREATE TRIGGER verdicts_never_change BEFORE UPDATE ON jobs
WHEN old.stage = 3 AND (new.stage != 3 OR new.report != old.report)
BEGIN
    SELECT RAISE(ABORT, 'a verdict cannot change');
END;

CREATE TABLE sandboxes (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    pool         TEXT NOT NULL,
    due_at       INTEGER,          -- when the reconciler has to look at it
    has_place    INTEGER NOT NULL, -- whether it counts against --max-sandboxes
    sandbox      TEXT NOT NULL,    -- sandbox/life.rs, as JSON
    state        TEXT AS (sandbox ->> '$.state'),
    name         TEXT AS (sandbox ->> '$.name'),
    container_id TEXT AS (sandbox ->> '$.container_id'),
    job_id       TEXT AS (sandbox ->> '$.job_id'),
    is_own       INTEGER AS (sandbox ->> '$.is_own')
) STRICT;

CREATE INDEX sandboxes_by_container ON sandboxes (container_id, pool) WHERE container_id IS NOT NULL;
CREATE INDEX sandboxes_by_job ON sandboxes (pool, job_id);
CREATE INDEX sandboxes_by_name ON sandboxes (pool, name) WHERE state != 'gone';
CREATE INDEX sandboxes_due ON sandboxes (pool, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX sandboxes_present ON sandboxes (pool) WHERE state NOT IN ('reserved', 'gone');
CREATE INDEX sandboxes_with_places ON sandboxes (pool) WHERE has_place;

CREATE TRIGGER sandboxes_go_with_their_job AFTER DELETE ON jobs
BEGIN
    DELETE FROM sandboxes WHERE pool = old.pool AND job_id = old.id;
END;

-- Those who have asked for a verdict that there is not yet.
CREATE TABLE listeners (
    pool   TEXT NOT NULL,
    job_id TEXT NOT NULL,
    sender TEXT NOT NULL,
    digest TEXT,
    since  INTEGER NOT NULL,
    PRIMARY KEY (pool, job_id, sender)
) STRICT;

CREATE TRIGGER parked_jobs_are_due_when_sealed AFTER UPDATE OF stage ON jobs
WHEN new.stage = 3 AND old.stage < 3
BEGIN
    UPDATE parked SET due_at = 0 WHERE pool = new.pool AND job_id = new.id AND NOT is_answered;
END;

CREATE TABLE cancels (
    pool       TEXT NOT NULL,
    id         TEXT NOT NULL,
    updated_at INTEGER NOT NULL,
    is_release INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (pool, id)
) STRICT;

-- The renewals that came before their job's verdict.
CREATE TABLE renewals (
    pool        TEXT NOT NULL,
    job_id      TEXT NOT NULL,
    expires_at  INTEGER NOT NULL,
    is_promised INTEGER NOT NULL, -- whether the job was known, and so the answer was `renewed`
    PRIMARY KEY (pool, job_id)
) STRICT;

-- The messages that wait in the intake for a place. This is all that it takes to answer one
-- without it, so no secret of the job's is here.
CREATE TABLE parked (
    pool         TEXT NOT NULL,
    job_id       TEXT NOT NULL,
    sender       TEXT NOT NULL,    -- where the verdict is to go
    metadata     TEXT NOT NULL,    -- the job's, as JSON
    deadline     INTEGER,
    since        INTEGER NOT NULL,
    due_at       INTEGER,          -- when it can be answered without a place
    is_answered  INTEGER NOT NULL DEFAULT 0,
    wants_result INTEGER NOT NULL DEFAULT 1,
    program      TEXT,             -- in the pool of `longshore local`, whose intake has it
    PRIMARY KEY (pool, job_id, sender)
) STRICT;

CREATE INDEX parked_due ON parked (pool, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX parked_unanswered ON parked (pool) WHERE NOT is_answered;

CREATE TRIGGER parked_jobs_are_due_when_cancelled AFTER INSERT ON cancels
BEGIN
    UPDATE parked SET due_at = 0 WHERE pool = new.pool AND job_id = new.id AND NOT is_answered;
END;

CREATE TABLE snapshots (
    id       TEXT PRIMARY KEY,
    pool     TEXT NOT NULL,
    due_at   INTEGER NOT NULL, -- when the reconciler has to look at it
    snapshot TEXT NOT NULL,    -- snapshot/life.rs, as JSON
    state    TEXT AS (snapshot ->> '$.state'),
    job_id   TEXT AS (snapshot ->> '$.job_id'),
    key      TEXT AS (snapshot ->> '$.key'),
    paused   TEXT AS (snapshot ->> '$.paused')
) STRICT;

CREATE INDEX snapshots_by_job ON snapshots (pool, job_id);
CREATE INDEX snapshots_by_key ON snapshots (pool, key) WHERE key IS NOT NULL;
CREATE INDEX snapshots_due ON snapshots (pool, due_at);
CREATE INDEX snapshots_pausing ON snapshots (paused) WHERE paused IS NOT NULL;
CREATE INDEX sandboxes_by_snapshot ON sandboxes (sandbox ->> '$.snapshot') WHERE state != 'gone';

-- The key for the hashes by which prepared snapshots are found. Unlike the identity, it is never shown.
CREATE TABLE secret (key BLOB NOT NULL) STRICT;
INSERT INTO secret VALUES (randomblob(32));
