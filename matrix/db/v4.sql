-- An attempt with either of these stays in history, and is no evidence.
ALTER TABLE attempts ADD COLUMN forgotten_at TEXT;
-- The run which found that something outside the job had changed since.
ALTER TABLE attempts ADD COLUMN outdated_by INTEGER REFERENCES runs;
CREATE INDEX attempts_outdated ON attempts (key) WHERE outdated_by NOT NULL;
CREATE INDEX attempts_forgotten ON attempts (uid) WHERE forgotten_at NOT NULL;
