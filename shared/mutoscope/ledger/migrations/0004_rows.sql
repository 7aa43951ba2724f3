-- A training row for each finished job that names a user. `token` is for the table `sequences`.
CREATE TABLE rows (
    entry     text PRIMARY KEY,
    job_id    text NOT NULL,
    caller    text NOT NULL,
    sequences text NOT NULL,
    "user"    text NOT NULL,
    time      timestamptz NOT NULL,
    token     text NOT NULL,
    prompt    text NOT NULL,
    model     text,
    saved     boolean NOT NULL DEFAULT false,
    shared    boolean NOT NULL DEFAULT false
);
CREATE INDEX rows_by_id ON rows (job_id);
CREATE INDEX rows_by_time ON rows (sequences, time, entry);

-- One row for each deletion of forgotten users whose bytes may still lie in PostgreSQL's files.
CREATE TABLE deletions (number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY);

-- The planner's statistics keep samples of values, which a deletion would not reach.
ALTER TABLE rows ALTER "user" SET STATISTICS 0, ALTER prompt SET STATISTICS 0,
    ALTER job_id SET STATISTICS 0;
ALTER TABLE jobs ALTER "user" SET STATISTICS 0, ALTER prompt SET STATISTICS 0,
    ALTER job_id SET STATISTICS 0;
ALTER TABLE background ALTER request SET STATISTICS 0, ALTER video SET STATISTICS 0,
    ALTER job_id SET STATISTICS 0;
