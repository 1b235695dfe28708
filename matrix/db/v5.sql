-- What the start-up hook of `matrix workaround` wrote in an attempt.
CREATE TABLE switch_records (
    attempt TEXT PRIMARY KEY REFERENCES attempts,
    text TEXT NOT NULL       -- JSON lines: the switches that were offered, and those that applied
);

-- What `matrix workaround` answered.
CREATE TABLE workarounds (
    run INTEGER PRIMARY KEY REFERENCES runs,
    subject TEXT NOT NULL,   -- a digest of the keys that it is about, whichever run found them
    found TEXT NOT NULL      -- JSON: the workarounds, best first
);
CREATE INDEX workarounds_by_subject ON workarounds (subject);
