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
