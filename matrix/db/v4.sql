-- The nightly runs that were completed. Only these are what the next night is compared with.
CREATE TABLE nights (
    run INTEGER PRIMARY KEY REFERENCES runs,
    searched INTEGER NOT NULL,  -- whether the budget let its search finish
    raised TEXT NOT NULL,       -- JSON: the stage and signature of each alarm
    unsent TEXT                 -- its summary, until a webhook has accepted it
);
