-- The commits that a job's refs named, as a JSON object by the index of each source.
ALTER TABLE jobs ADD COLUMN pins TEXT NOT NULL DEFAULT '{}';
-- When the first attempt that counts began. A fetch is tried again only within the time limit after it.
ALTER TABLE jobs ADD COLUMN first_attempt_at INTEGER;
