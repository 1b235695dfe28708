-- What `matrix reduce` made. The models themselves stay out, since a database is passed around.
CREATE TABLE reductions (
    run INTEGER PRIMARY KEY REFERENCES runs,
    subject TEXT NOT NULL,        -- the keys of the works that it is about, whichever run found them
    bad_cell INTEGER NOT NULL REFERENCES cells,  -- the probes that ran the finished files
    good_cell INTEGER REFERENCES cells,
    files TEXT NOT NULL,          -- JSON: where each of them was written
    is_private INTEGER NOT NULL   -- whether they hold weights or inputs of the original
);
