-- A job may leave its size and length to its model. They are null until its video is made.
ALTER TABLE jobs
    ALTER size DROP NOT NULL,
    ALTER frames DROP NOT NULL,
    ADD aspect_ratio text,
    ADD seconds      double precision,
    ADD width        integer,
    ADD height       integer,
    ADD fps          double precision;
