-- A container's life after the verdict, and the jobs that wait for a place.

-- The containers that a pool has created, or has given a lease. A job's own record cannot say this,
-- since several jobs may share a container.
CREATE TABLE sandboxes (
    pool         TEXT NOT NULL,
    container_id TEXT NOT NULL,
    name         TEXT NOT NULL,
    job_id       TEXT NOT NULL,    -- the job that created it, or else the first to give it a lease
    leased_by    TEXT,             -- the job that last set its end
    released_by  TEXT,             -- the job through which it was released
    is_own       INTEGER,          -- whether the pool created it; NULL until its labels have told
    since        INTEGER NOT NULL,
    expires_at   INTEGER,          -- NULL without a lease
    reason       TEXT,             -- requested, ttl or gone, once nothing can save it
    due_at       INTEGER,          -- when to try to remove it next
    outcome      TEXT,             -- removed or absent, once it is gone
    ended_at     INTEGER,
    PRIMARY KEY (pool, container_id)
) STRICT;

CREATE INDEX sandboxes_alive ON sandboxes (pool, is_own) WHERE outcome IS NULL;
CREATE INDEX sandboxes_due ON sandboxes (pool, due_at) WHERE due_at IS NOT NULL;

-- Earlier versions did not record whether a job had created its container.
INSERT OR IGNORE INTO sandboxes (pool, container_id, name, job_id, since)
SELECT jobs.pool, key, detail, job_id, since
FROM holdings JOIN jobs ON jobs.pool = holdings.pool AND jobs.id = job_id
WHERE kind = 'container' AND stage >= 2 ORDER BY since;

-- A release is a cancel that also removes the container.
ALTER TABLE cancels ADD COLUMN is_release INTEGER NOT NULL DEFAULT 0;

-- The renewals that came before their job's verdict.
CREATE TABLE renewals (
    pool        TEXT NOT NULL,
    job_id      TEXT NOT NULL,
    expires_at  INTEGER NOT NULL,
    is_promised INTEGER NOT NULL, -- whether the job was known, and so the answer was `renewed`
    PRIMARY KEY (pool, job_id)
) STRICT;

CREATE INDEX holdings_of_places ON holdings (pool) WHERE kind = 'place';
CREATE INDEX jobs_under_way ON jobs (pool, updated_at)
WHERE stage < 3 AND (transition IS NOT 'waiting' OR waiting_for IS NOT 'capacity');

-- The messages that wait in the broker for a place. This is all that it takes to answer one
-- without it, so no secret of the job's is here.
CREATE TABLE parked (
    pool        TEXT NOT NULL,
    job_id      TEXT NOT NULL,
    sender      TEXT NOT NULL,    -- where the verdict is to go
    metadata    TEXT NOT NULL,    -- the job's, as JSON
    deadline    INTEGER,
    since       INTEGER NOT NULL,
    due_at      INTEGER,          -- when it can be answered without a place
    is_answered INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (pool, job_id, sender)
) STRICT;

CREATE INDEX parked_due ON parked (pool, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX parked_unanswered ON parked (pool) WHERE NOT is_answered;

CREATE TRIGGER parked_jobs_are_due_when_cancelled AFTER INSERT ON cancels
BEGIN
    UPDATE parked SET due_at = 0 WHERE pool = new.pool AND job_id = new.id AND NOT is_answered;
END;

CREATE TRIGGER parked_jobs_are_due_when_sealed AFTER UPDATE OF stage ON jobs
WHEN new.stage = 3 AND old.stage < 3
BEGIN
    UPDATE parked SET due_at = 0 WHERE pool = new.pool AND job_id = new.id AND NOT is_answered;
END;
