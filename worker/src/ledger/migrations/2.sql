-- Moves what a job holds from its row to a table of its own. Times are milliseconds since 1970.

CREATE TABLE holdings (
    pool   TEXT NOT NULL,
    job_id TEXT NOT NULL,
    kind   TEXT NOT NULL,    -- name, creation, container, exec or directory
    key    TEXT NOT NULL,    -- the name, id or path
    detail TEXT NOT NULL,    -- a container's name; an exec's container; 'new' for a directory
    duty   TEXT NOT NULL,    -- held, owed or watched
    since  INTEGER NOT NULL, -- when it got this duty
    due_at INTEGER,          -- when the sweep looks at it next; NULL while it is held
    PRIMARY KEY (pool, job_id, kind, key)
) STRICT;

CREATE INDEX holdings_due ON holdings (pool, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX holdings_owed ON holdings (key) WHERE duty = 'owed';
CREATE INDEX holdings_of_names ON holdings (key) WHERE kind = 'name';
CREATE INDEX holdings_of_execs ON holdings (detail) WHERE kind = 'exec';

CREATE TRIGGER holdings_go_with_their_job AFTER DELETE ON jobs
BEGIN
    DELETE FROM holdings WHERE pool = old.pool AND job_id = old.id;
END;

INSERT INTO holdings
SELECT pool, id, 'container', container_id, coalesce(container_name, ''),
       iif(owes_removal, 'owed', 'held'), updated_at, iif(owes_removal, updated_at, NULL)
FROM jobs WHERE container_id IS NOT NULL;

-- Of two jobs that asked for one name, the one that is inserted first goes first.
INSERT INTO holdings
SELECT pool, id, 'name', requested_name, '', 'held', updated_at, NULL
FROM jobs WHERE requested_name IS NOT NULL AND stage < 2
ORDER BY container_id IS NULL, updated_at;

INSERT INTO holdings
SELECT pool, id, 'creation', requested_name, '',
       CASE
           WHEN stage < 2 THEN 'held'
           WHEN container_id IS NOT NULL THEN 'watched'
           WHEN stage = 2 OR instr(report, CAST('"compensation":"pending"' AS BLOB)) THEN 'owed'
           ELSE 'watched'
       END,
       updated_at, iif(stage < 2, NULL, updated_at)
FROM jobs WHERE requested_name IS NOT NULL;

-- An attempt that broke off may have left files, and version 1 did not record where.
INSERT INTO holdings
SELECT pool, id, 'directory', '', '', 'held', updated_at, NULL
FROM jobs WHERE stage = 0 AND container_id IS NOT NULL;

-- The tars of a job that succeeded have ended. Those of any other may still be running.
INSERT INTO holdings
SELECT pool, jobs.id, 'exec', exec.value, container_id, iif(stage < 2, 'held', 'watched'),
       updated_at, iif(stage < 2, NULL, updated_at)
FROM jobs, json_each('["' || replace(exec_ids, ' ', '","') || '"]') AS exec
WHERE exec_ids != '' AND container_id IS NOT NULL
  AND (stage = 0 OR instr(report, CAST('"error":{' AS BLOB)));

-- A decided failure now says what its compensation is if it has nothing to remove.
UPDATE jobs SET report = CAST(json_set(CAST(report AS TEXT), '$.compensation',
    CASE
        WHEN CAST(report AS TEXT) ->> '$.error.code' = 'container_not_found' THEN 'absent'
        WHEN container_id IS NOT NULL OR CAST(report AS TEXT) ->> '$.error.code'
            IN ('container_not_managed', 'container_exists', 'engine_error') THEN 'kept'
        ELSE 'absent'
    END) AS BLOB)
WHERE stage = 2 AND CASE WHEN json_valid(CAST(report AS TEXT))
    THEN CAST(report AS TEXT) ->> '$.error' IS NOT NULL END;

-- A worker of version 1 that is still running can no longer read or write a job, so it waits and
-- does no harm. If these columns stayed, it would record duties that no sweep sees.
DROP INDEX jobs_by_container;
DROP INDEX jobs_owing_removal;
DROP INDEX jobs_requesting;
ALTER TABLE jobs DROP COLUMN container_id;
ALTER TABLE jobs DROP COLUMN container_name;
ALTER TABLE jobs DROP COLUMN requested_name;
ALTER TABLE jobs DROP COLUMN exec_ids;
ALTER TABLE jobs DROP COLUMN owes_removal;

ALTER TABLE jobs ADD COLUMN transition TEXT;
ALTER TABLE jobs ADD COLUMN outages INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN saw_running INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN waiting_for TEXT;
ALTER TABLE jobs ADD COLUMN waiting_since INTEGER;
