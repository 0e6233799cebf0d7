-- Snapshots of sandboxes.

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
