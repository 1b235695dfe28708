-- An attempt with either of these stays in history, and is no evidence.
ALTER TABLE attempts ADD COLUMN forgotten_at TEXT;
-- The run which found that something outside the job had changed since.
ALTER TABLE attempts ADD COLUMN outdated_by INTEGER REFERENCES runs;
CREATE INDEX attempts_outdated ON attempts (key) WHERE outdated_by NOT NULL;
CREATE INDEX attempts_forgotten ON attempts (uid) WHERE forgotten_at NOT NULL;

-- What the indexes listed when a recipe was resolved. Its answer lasts only while they still do.
CREATE TABLE resolution_pages (
    recipe TEXT PRIMARY KEY,
    until TEXT NOT NULL,    -- later uploads played no part
    states TEXT NOT NULL    -- JSON: a digest of each package's files
);

-- The locks from before hashes, each with the one set of files that its attempts are taken to have had.
CREATE TABLE lock_contents (
    digest TEXT PRIMARY KEY REFERENCES locks,
    content TEXT NOT NULL UNIQUE
);
