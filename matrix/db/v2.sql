ALTER TABLE attempts ADD COLUMN finished_at TEXT;
ALTER TABLE attempts ADD COLUMN held TEXT NOT NULL DEFAULT '{}';

CREATE TABLE works (
    key TEXT PRIMARY KEY,
    stage TEXT NOT NULL,
    spec TEXT NOT NULL,     -- JSON: all that the stage sees. Its lock and file lists name parts
    passed TEXT NOT NULL,   -- JSON: the host's variables that it was given, without their values
    sandbox TEXT NOT NULL,
    system TEXT NOT NULL,   -- the image's recipe or id
    is_step INTEGER NOT NULL,
    fail_if_log TEXT,
    inputs TEXT NOT NULL    -- JSON: the key of each subfolder of MATRIX_IN
);

CREATE TABLE parts (
    digest TEXT PRIMARY KEY,
    value TEXT NOT NULL     -- JSON that many works share
);

ALTER TABLE cell_stages ADD COLUMN key TEXT REFERENCES works;

-- The nightly runs that were completed. Only these are what the next night is compared with.
CREATE TABLE nights (
    run INTEGER PRIMARY KEY REFERENCES runs,
    searched INTEGER NOT NULL,  -- whether the budget let its search finish
    raised TEXT NOT NULL,       -- JSON: the stage and signature of each alarm
    unsent TEXT                 -- its summary, until a webhook has accepted it
);
