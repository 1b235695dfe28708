-- An attempt with either of these stays in history, and is no evidence.
ALTER TABLE attempts ADD COLUMN forgotten_at TEXT;
-- The run which found that something outside the job had changed since.
ALTER TABLE attempts ADD COLUMN outdated_by INTEGER REFERENCES runs;
-- The model of the processor that it ran on.
ALTER TABLE attempts ADD COLUMN cpu_model TEXT;
-- JSON: the operator of each node that is left.
ALTER TABLE reductions ADD COLUMN operators TEXT NOT NULL DEFAULT '[]';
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

-- The attempts of two cells that `matrix compare` made in one round. Only these are ever compared.
CREATE TABLE comparison_rounds (
    id INTEGER PRIMARY KEY,
    subject TEXT NOT NULL,    -- a digest of the keys of both sides' timed stages
    series INTEGER NOT NULL,  -- a rerun, or another node, begins a new one
    baseline TEXT NOT NULL,   -- JSON: the attempt of each timed stage
    other TEXT NOT NULL
);
CREATE INDEX comparison_rounds_by_subject ON comparison_rounds (subject, series);

CREATE TABLE comparisons (
    cell INTEGER PRIMARY KEY REFERENCES cells,
    baseline_cell INTEGER NOT NULL REFERENCES cells,
    position INTEGER NOT NULL,  -- the order in which the values were given
    metric TEXT,                -- the one that the verdict is about
    rounds INTEGER NOT NULL,
    metrics TEXT NOT NULL,      -- JSON: these two as `--json` has them
    outputs TEXT NOT NULL
);

CREATE VIEW metrics AS
SELECT c.run, r.job, c.id AS cell, c.target, c.axes, c.origin, c.status, m.key AS metric, m.value,
       (SELECT a.started_at FROM cell_stages s JOIN attempts a ON a.uid = s.attempt
        WHERE s.cell = c.id AND s.stage = substr(m.key, 1, instr(m.key, '.') - 1)) AS measured_at
FROM cells c JOIN runs r ON r.id = c.run, json_each(c.metrics) m;

-- What the start-up hook of `matrix workaround` or `explain` wrote in an attempt.
CREATE TABLE switch_records (
    attempt TEXT PRIMARY KEY REFERENCES attempts,
    text TEXT NOT NULL       -- JSON lines: the switches that were offered or applied, or profiles
);

-- What `matrix workaround`, `explain` or `blame` answered.
CREATE TABLE answers (
    run INTEGER PRIMARY KEY REFERENCES runs,
    subject TEXT NOT NULL,      -- a digest of the keys that it is about, whichever run found them
    is_found INTEGER NOT NULL,
    answer TEXT NOT NULL        -- JSON, as a finding's field has it
);
CREATE INDEX answers_by_subject ON answers (subject);

-- By which `matrix merge` knows a run again. An older run has only its start, job and verb.
ALTER TABLE runs ADD COLUMN uid TEXT;
