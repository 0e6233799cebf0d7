CREATE TABLE jobs (
    pool           TEXT NOT NULL,
    id             TEXT NOT NULL,
    fingerprint    BLOB NOT NULL,
    stage          INTEGER NOT NULL, -- 0 attempting, 1 filled, 2 decided, 3 sealed
    attempts       INTEGER NOT NULL,
    open_attempts  INTEGER NOT NULL,
    container_id   TEXT,
    container_name TEXT,
    requested_name TEXT,
    exec_ids       TEXT NOT NULL,    -- separated by spaces
    owes_removal   INTEGER NOT NULL,
    updated_at     INTEGER NOT NULL, -- milliseconds since 1970
    report         BLOB NOT NULL,    -- the event's data; once sealed, the whole event
    PRIMARY KEY (pool, id)
) STRICT;

CREATE INDEX jobs_by_stage ON jobs (pool, stage, updated_at);
CREATE INDEX jobs_by_container ON jobs (container_id, stage);
CREATE INDEX jobs_owing_removal ON jobs (pool) WHERE owes_removal;
CREATE INDEX jobs_requesting ON jobs (pool, stage) WHERE requested_name IS NOT NULL;

CREATE TRIGGER jobs_only_move_forward BEFORE UPDATE ON jobs
WHEN new.stage < old.stage OR (old.stage = 3 AND new.report != old.report)
BEGIN
    SELECT RAISE(ABORT, 'a job cannot go back, nor its verdict change');
END;

CREATE TABLE cancels (
    pool       TEXT NOT NULL,
    id         TEXT NOT NULL,
    updated_at INTEGER NOT NULL,
    PRIMARY KEY (pool, id)
) STRICT;

CREATE TABLE identity (id TEXT NOT NULL) STRICT;
INSERT INTO identity VALUES (lower(hex(randomblob(8))));
