-- A background job has `request` until it ends, and then perhaps `video` until `expires_at`.
CREATE TABLE background (
    entry        text PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    caller       text NOT NULL,
    job_id       text NOT NULL,
    fingerprint  text NOT NULL,
    lane         smallint NOT NULL,
    number       bigint GENERATED ALWAYS AS IDENTITY,
    model        text,          -- null: the default model, when its turn comes
    pinned_to    text,
    trace        json NOT NULL, -- W3C headers
    request      bytea,         -- an AnimateRequest as MessagePack, with its picture and seed
    leased_by    text,
    leased_until timestamptz,
    video        bytea,
    expires_at   timestamptz,
    UNIQUE (caller, job_id)
);
ALTER TABLE background ALTER request SET STORAGE EXTERNAL, ALTER video SET STORAGE EXTERNAL;
CREATE INDEX background_waiting ON background (lane, number)
    WHERE expires_at IS NULL AND leased_by IS NULL;
CREATE INDEX background_leased ON background (leased_by) WHERE leased_by IS NOT NULL;
CREATE INDEX background_unfinished ON background (caller) WHERE expires_at IS NULL;
CREATE INDEX background_expiry ON background (expires_at) WHERE expires_at IS NOT NULL;
