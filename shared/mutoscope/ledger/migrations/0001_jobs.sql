-- A row is a JobRecord. `json` keeps the order of `timings`, which `jsonb` would lose.
CREATE TABLE jobs (
    entry       text PRIMARY KEY,
    job_id      text NOT NULL,
    caller      text NOT NULL,
    background  boolean NOT NULL,
    status      text NOT NULL,
    prompt      text NOT NULL,
    model       text,
    seed        bigint,
    size        integer NOT NULL,
    frames      integer NOT NULL,
    format      text NOT NULL,
    params      json NOT NULL,
    priority    text NOT NULL,
    "user"      text,
    home        text NOT NULL,
    gateway     text NOT NULL,
    region      text,
    worker      text,
    attempts    json NOT NULL,
    timings     json NOT NULL,
    gpu_s       double precision NOT NULL,
    warnings    json NOT NULL,
    error       json,
    trace_id    text NOT NULL,
    created_at  timestamptz NOT NULL,
    deadline_at timestamptz NOT NULL,
    finished_at timestamptz
);
CREATE INDEX jobs_by_time ON jobs (created_at);
CREATE INDEX jobs_by_caller ON jobs (caller, created_at);
CREATE INDEX jobs_by_id ON jobs (job_id);
CREATE INDEX jobs_open ON jobs (deadline_at) WHERE finished_at IS NULL;
