CREATE TABLE keys (
    sha256     text PRIMARY KEY,
    name       text NOT NULL,
    rate_per_s double precision NOT NULL,
    priority   text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz
);
CREATE UNIQUE INDEX keys_in_use ON keys (name) WHERE revoked_at IS NULL;
