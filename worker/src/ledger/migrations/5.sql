-- A sandbox becomes a row from its reservation on, and takes over what the table `holdings` said.

DROP TRIGGER jobs_only_move_forward;
DROP TRIGGER holdings_go_with_their_job;
DROP TRIGGER parked_jobs_are_due_when_sealed;
DROP INDEX jobs_by_stage;
DROP INDEX sandboxes_due;
ALTER TABLE jobs RENAME TO old_jobs;
ALTER TABLE sandboxes RENAME TO old_sandboxes;
ALTER TABLE parked ADD COLUMN wants_result INTEGER NOT NULL DEFAULT 1;
ALTER TABLE parked ADD COLUMN program TEXT;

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

-- Each job, with what it held.
CREATE TEMP TABLE holders AS
SELECT pool, job_id,
       max(iif(kind = 'container', key, NULL)) AS container_id,
       max(iif(kind = 'container', detail, NULL)) AS container_name,
       max(kind = 'container' AND duty = 'owed') AS owes_container,
       max(iif(kind IN ('name', 'creation'), key, NULL)) AS wanted_name,
       max(iif(kind = 'creation', duty, NULL)) AS creation,
       max(kind = 'place') AS has_place,
       max(kind IN ('name', 'place')) AS is_creating,
       max(kind = 'directory') AS has_written,
       max(kind NOT IN ('name', 'place', 'creation', 'container', 'exec', 'directory')
           OR duty NOT IN ('held', 'owed', 'watched')) AS is_unreadable,
       min(since) AS since,
       min(rowid) AS position
FROM holdings GROUP BY pool, job_id;

CREATE INDEX temp.holders_by_job ON holders (pool, job_id);
CREATE INDEX temp.holders_by_container ON holders (pool, container_id);

INSERT INTO jobs
SELECT old.pool, id, fingerprint, stage, updated_at,
    json_object(
        'attempts', attempts,
        'open_attempts', open_attempts,
        'outages', outages,
        'first_attempt_at', first_attempt_at,
        'is_waiting', json(iif(transition IN ('waiting', 'refunded') AND waiting_for IS NOT NULL, 'true', 'false')),
        'wait', json(iif(waiting_for IS NULL, NULL,
            json_object('reason', waiting_for, 'since', coalesce(waiting_since, updated_at)))),
        'container', json(iif(container_id IS NULL, NULL, json_object('id', container_id, 'name', container_name))),
        'saw_running', json(iif(saw_running, 'true', 'false')),
        'is_unreadable', json(iif(stage < 3 AND (is_unreadable OR NOT json_valid(pins) OR transition NOT IN (
            'reserved', 'identified', 'placed', 'waiting', 'attempting', 'discarded', 'resolved', 'creating',
            'created', 'writing', 'executing', 'refunded', 'retrying', 'filled', 'decided', 'adopted',
            'removed', 'sealed', 'swept')), 'true', 'false')),
        'pins', json(iif(json_valid(pins), pins, '{}')),
        'written', json((SELECT json_group_object(key, json(iif(detail = 'new', 'true', 'false'))) FROM holdings
            WHERE pool = old.pool AND job_id = id AND kind = 'directory' AND key != '')),
        -- Nothing lists what those attempts wrote, so the next one cannot delete it.
        'warnings', json((SELECT json_group_array(json_object('code', 'leftovers', 'path', iif(key = '', '/', key),
            'message', 'an attempt of an earlier version broke off here; a file that has left the source since then may remain, perhaps cut short'))
            FROM holdings WHERE pool = old.pool AND job_id = id AND kind = 'directory' AND (key != '' OR NOT is_creating)))),
    -- A failure that is decided now says `pending` until its container is seen to.
    iif(stage = 2 AND json_valid(CAST(report AS TEXT)) AND (owes_container OR creation = 'owed' OR transition = 'removed'),
        CAST(json_set(CAST(report AS TEXT), '$.compensation', 'pending') AS BLOB), report)
FROM old_jobs AS old LEFT JOIN holders ON holders.pool = old.pool AND job_id = id;

CREATE TEMP TABLE lives (
    pool, name, container_id, job_id, is_own, state, since, deadline, leased_by, ended_by, cause, outcome);

-- The containers that had a row. One whose job has no verdict yet is still being prepared.
INSERT INTO lives
SELECT old.pool, name, old.container_id, old.job_id, is_own IS 1,
    CASE WHEN outcome IS NOT NULL THEN 'gone'
         WHEN reason IS NOT NULL OR debtor.job_id IS NOT NULL THEN 'ending'
         ELSE 'live' END,
    old.since, expires_at, leased_by, coalesce(released_by, debtor.job_id),
    CASE WHEN reason IS NOT NULL THEN reason
         WHEN debtor.job_id = old.job_id THEN 'failed'
         WHEN debtor.job_id IS NOT NULL THEN 'later_job_failed' END,
    outcome
FROM old_sandboxes AS old
LEFT JOIN (SELECT pool, container_id, min(job_id) AS job_id FROM holders WHERE owes_container GROUP BY 1, 2) AS debtor
    ON debtor.pool = old.pool AND debtor.container_id = old.container_id;

-- The removals that failed jobs owed of other containers.
INSERT INTO lives
SELECT pool, container_name, container_id, min(job_id), max(is_creating), 'ending', since, NULL, NULL, min(job_id), 'failed', NULL
FROM holders
WHERE owes_container AND container_id NOT IN (SELECT container_id FROM old_sandboxes WHERE pool = holders.pool)
GROUP BY pool, container_id;

-- The create requests that were never answered, and are no longer their job's hope.
INSERT INTO lives
SELECT pool, wanted_name, NULL, job_id, 1, iif(creation = 'owed', 'ending', 'awaited'), since,
    unixepoch() * 1000 + 3600000, NULL, job_id, 'failed', NULL
FROM holders WHERE creation IN ('owed', 'watched') OR (creation = 'held' AND container_id IS NOT NULL);

-- The unfinished `create` jobs. Each gets an hour to come back.
INSERT INTO lives
SELECT holders.pool, coalesce(container_name, wanted_name), container_id, job_id, 1,
    CASE WHEN container_id IS NOT NULL THEN 'preparing'
         WHEN creation IS NOT NULL THEN 'requested'
         WHEN has_place THEN 'placed'
         ELSE 'reserved' END,
    since, unixepoch() * 1000 + 3600000, NULL, NULL, NULL, NULL
FROM holders JOIN old_jobs ON old_jobs.pool = holders.pool AND id = job_id
WHERE is_creating AND NOT owes_container AND transition IS NOT 'removed'
  AND (stage < 2 OR (stage = 2 AND container_id IS NOT NULL))
  AND coalesce(container_id, '') NOT IN (SELECT container_id FROM old_sandboxes WHERE pool = holders.pool)
ORDER BY position;

INSERT INTO sandboxes (pool, due_at, has_place, sandbox)
SELECT pool,
    CASE WHEN state = 'gone' THEN NULL
         WHEN state = 'ending' OR (state = 'live' AND NOT is_own AND deadline IS NULL) THEN 0
         ELSE deadline END,
    is_own AND state NOT IN ('reserved', 'awaited', 'gone'),
    json_object('name', name, 'container_id', container_id, 'job_id', job_id,
        'is_own', json(iif(is_own, 'true', 'false')), 'state', state, 'since', since, 'deadline', deadline,
        'leased_by', leased_by, 'ended_by', ended_by, 'cause', cause, 'outcome', outcome)
FROM lives ORDER BY rowid;

DROP TABLE lives;
DROP TABLE holders;
DROP TABLE holdings;
DROP TABLE old_jobs;
DROP TABLE old_sandboxes;
