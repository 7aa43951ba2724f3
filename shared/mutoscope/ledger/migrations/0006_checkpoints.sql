ALTER TABLE jobs ADD model_version text, ADD quality text;

-- A background job's latest checkpoint, as MessagePack. It is rewritten at every step, so it stays
-- out of the write-ahead log, and a crash of PostgreSQL empties the table.
CREATE UNLOGGED TABLE checkpoints (
    entry      text PRIMARY KEY REFERENCES background ON DELETE CASCADE,
    checkpoint bytea NOT NULL
);
ALTER TABLE checkpoints ALTER checkpoint SET STORAGE EXTERNAL, ALTER checkpoint SET STATISTICS 0;
