"""PostgreSQL: the record of every job, background jobs, and API keys."""
