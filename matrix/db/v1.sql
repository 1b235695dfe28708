CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    job TEXT NOT NULL,
    verb TEXT NOT NULL,
    started_at TEXT NOT NULL,
    finished_at TEXT,
    sandbox TEXT NOT NULL,
    python TEXT,            -- the default that was chosen for the job, if it needed one
    spec TEXT NOT NULL,     -- JSON: the resolved job
    axes TEXT NOT NULL,     -- JSON: each axis's swept values, in order
    files TEXT NOT NULL,    -- JSON: each stage's files and their digests
    notes TEXT NOT NULL DEFAULT '[]'
);

CREATE TABLE locks (
    digest TEXT PRIMARY KEY,
    python TEXT NOT NULL,
    packages TEXT NOT NULL
);

CREATE TABLE resolutions (
    recipe TEXT PRIMARY KEY,
    lock TEXT,
    conflict TEXT,
    lasting INTEGER NOT NULL  -- whether resolving again could give nothing else
);

CREATE TABLE attempts (
    uid TEXT PRIMARY KEY,
    key TEXT NOT NULL,
    number INTEGER NOT NULL,
    run INTEGER NOT NULL REFERENCES runs,
    stage TEXT NOT NULL,
    lock TEXT NOT NULL REFERENCES locks,
    lineage TEXT NOT NULL,
    status TEXT NOT NULL,
    exit_code INTEGER,
    signal INTEGER,
    fail_if_log TEXT,
    signature TEXT,
    message TEXT,
    rules INTEGER NOT NULL,   -- the version of the rules that derived the signature
    metrics TEXT NOT NULL,
    alone INTEGER NOT NULL,
    node TEXT,
    device TEXT,
    started_at TEXT NOT NULL,
    UNIQUE (key, number)
);
CREATE INDEX attempts_by_rules ON attempts (rules);

CREATE TABLE logs (
    attempt TEXT PRIMARY KEY REFERENCES attempts,
    text TEXT NOT NULL
);

CREATE TABLE cells (
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs,
    target TEXT NOT NULL,
    axes TEXT NOT NULL,
    origin TEXT NOT NULL,
    status TEXT NOT NULL,
    stage TEXT NOT NULL,
    attempt TEXT REFERENCES attempts,  -- the one that decided the status, if one did
    signature TEXT,                    -- these two only where none did
    message TEXT,
    rate REAL,
    expected TEXT,
    seconds REAL NOT NULL,
    metrics TEXT NOT NULL
);
CREATE INDEX cells_by_run ON cells (run);

CREATE TABLE cell_stages (
    cell INTEGER NOT NULL REFERENCES cells,
    position INTEGER NOT NULL,
    stage TEXT NOT NULL,
    lock TEXT NOT NULL REFERENCES locks,
    attempt TEXT REFERENCES attempts,
    PRIMARY KEY (cell, position)
) WITHOUT ROWID;

CREATE TABLE boundaries (
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs,
    kind TEXT NOT NULL,
    axis TEXT NOT NULL,
    "before" TEXT NOT NULL,
    "after" TEXT NOT NULL,
    stage TEXT NOT NULL,
    skipped TEXT NOT NULL,
    requires TEXT NOT NULL,
    cause TEXT NOT NULL,
    confidence REAL NOT NULL,
    rate REAL,
    metric TEXT,
    evidence TEXT NOT NULL,
    works TEXT NOT NULL,
    notes TEXT NOT NULL,
    attempt TEXT REFERENCES attempts,
    before_cell INTEGER NOT NULL REFERENCES cells,
    after_cell INTEGER NOT NULL REFERENCES cells
);
CREATE INDEX boundaries_by_place ON boundaries (axis, "before", "after");

CREATE VIEW results AS
SELECT c.run, r.job, r.started_at, c.id AS cell, c.target, c.axes, c.origin, c.status, c.stage,
       coalesce(a.signature, c.signature) AS signature, coalesce(a.message, c.message) AS message,
       c.rate, c.expected, c.seconds, c.metrics, a.started_at AS measured_at,
       coalesce(a.run != c.run, 0) AS reused, a.node, a.device
FROM cells c JOIN runs r ON r.id = c.run LEFT JOIN attempts a ON a.uid = c.attempt;

CREATE VIEW findings AS
SELECT b.id, b.run, r.job, b.kind, b.axis, b."before", b."after", b.stage, b.skipped, b.requires,
       b.cause, a.signature, a.message, b.confidence, b.rate, b.metric, b.evidence, b.works,
       b.notes, b.before_cell, b.after_cell,
       (SELECT min(earlier.started_at) FROM boundaries same JOIN runs earlier ON earlier.id = same.run
        WHERE earlier.job = r.job AND same.axis = b.axis AND same."before" = b."before"
          AND same."after" = b."after" AND same.kind = b.kind AND same.stage = b.stage) AS first_seen
FROM boundaries b JOIN runs r ON r.id = b.run LEFT JOIN attempts a ON a.uid = b.attempt;

CREATE VIEW packages AS
SELECT c.run, s.cell, s.stage, p.key AS package, p.value AS version
FROM cell_stages s JOIN cells c ON c.id = s.cell JOIN locks l ON l.digest = s.lock,
     json_each(json_set(l.packages, '$.python', l.python)) p;
