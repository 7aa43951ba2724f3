"""PostgreSQL as hosts offer it: behind PgBouncer, with TLS, and by URLs with libpq's parameters."""

import asyncio
import os
import subprocess
import tempfile
import traceback
from contextlib import closing, contextmanager
from datetime import UTC, date, datetime
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pyarrow.parquet as pq
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet import wait_for
from mutoscope import MutoscopeError
from mutoscope.join.postgres import query_source
from mutoscope.ledger import database as ledger
from mutoscope.ledger.database import Database, LedgerDown
from mutoscope.ledger.forgetting import delete_users, erase_deleted
from mutoscope.ledger.postgres_url import connection_arguments
from mutoscope.ledger.rows import FOR_TRAINING
from mutoscope.protocol.ids import ids_of
from mutoscope.stack.nats_server import choose_port
from programs import program
from stacks import Postgres, Stack

SESSION = """SELECT current_setting('search_path'), current_setting('timezone'),
    current_setting('extra_float_digits'), (SELECT count(*) FROM pg_prepared_statements),
    (SELECT count(*) FROM pg_cursors WHERE name <> ''),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""


def stranger(url):
    return psycopg.connect(url, autocommit=True, prepare_threshold=None)


def value(url, query, *arguments):
    async def run():
        with closing(Database(url)) as database:
            return await database.value(query, *arguments)

    return asyncio.run(run())


def rows_of(url, query, folder, *arguments):
    query_source(url, query, arguments, folder)
    return pq.read_table(folder / "query.parquet").to_pylist()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It offers TLS, and its defaults are not the ledger's."""
    folder, authority = tmp_path_factory.mktemp("hosted"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other.pem")
    with Postgres(folder) as started, stranger(started.url) as admin:
        data = Path(admin.execute("SHOW data_directory").fetchone()[0])
        both = data / "both.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
        both.chmod(0o600)
        os.chown(both, data.stat().st_uid, -1)
        tls = {"ssl": "on", "ssl_cert_file": both, "ssl_key_file": both}
        for name, setting in (tls | {"timezone": "Asia/Tokyo"}).items():
            admin.execute(f"ALTER SYSTEM SET {name} = '{setting}'")
        admin.execute("SELECT pg_reload_conf()")
        wait_for(lambda: admin.execute("SHOW ssl").fetchone() == ("on",))
        started.folder, started.bare = folder, started.url.partition("?")[0]
        yield started


@contextmanager
def pgbouncer(url):
    """In transaction mode. Its database `single` has one session, which all clients share."""
    parts, port = urlsplit(url), choose_port(0)
    target = f"host=127.0.0.1 port={parts.port} dbname=postgres"
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "users").write_text(f'"{parts.username}" "{parts.password}"\n')
        (folder / "ini").write_text(
            f"[databases]\npostgres = {target}\nsingle = {target} pool_size=1\n"
            f"[pgbouncer]\npool_mode = transaction\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n"
            f"unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {folder / 'users'}\n"
        )
        flags = ["--user", "nobody"] if os.geteuid() == 0 else []
        with (folder / "log").open("w") as log:
            process = subprocess.Popen([program("pgbouncer"), *flags, folder / "ini"], stderr=log)
        try:
            wait_for(lambda: "process up" in (folder / "log").read_text())
            yield f"postgresql://{parts.username}:{parts.password}@127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def pooler(server):
    with pgbouncer(server.url) as url:
        yield url


def test_a_stack_keeps_and_erases_its_ledger_behind_pgbouncer(server, pooler, tmp_path):
    url, files = f"{pooler}/postgres?pgbouncer=true", "SELECT pg_relation_filenode('jobs')"

    async def forget(user):
        with closing(Database(url)) as database:
            await delete_users(database, set(ids_of(user)))
            return await erase_deleted(database)

    with Stack(tmp_path / "data", "--record", "jobs", MUTOSCOPE_POSTGRES_URL=url) as stack:
        caller = stack.new_caller()
        job_id = caller.background(user="ann")
        assert caller.until(job_id, "succeeded")["created_at"].endswith("Z")
        assert caller.job(job_id, then="/video").status_code == 200
        (row,) = wait_for(lambda: rows_of(url, FOR_TRAINING, tmp_path, "jobs"))
        assert (row["user"], row["job_id"]) == ("ann", job_id)

        before = value(server.url, files)
        assert asyncio.run(forget("ann")) == "all"
        assert caller.job(job_id).status_code == 404 and value(server.url, files) != before
        assert "The ledger is unavailable" not in stack.log


async def test_a_shared_session_neither_changes_a_query_nor_keeps_a_trace_of_it(pooler, tmp_path):
    url, moment = f"{pooler}/single", datetime(2025, 3, 14, 1, 2, 3, 4, tzinfo=UTC)
    with stranger(url) as other, closing(Database(url)) as database:
        other.execute("SET search_path = pg_catalog; SET extra_float_digits = 0")
        before = other.execute(SESSION).fetchone()
        query = "SELECT $1::timestamptz, to_json($1::timestamptz) FROM migrations WHERE number = 1"
        for _ in range(3):
            for ((time, text),) in await asyncio.gather(
                *(database.fetch(query, moment) for _ in range(20))
            ):
                assert (str(time), text) == (str(moment), '"2025-03-14T01:02:03.000004+00:00"')
            with pytest.raises(LedgerDown, match="absent"):
                await database.fetch("SELECT absent")
            await database.rewrite("keys", "rows")
            assert rows_of(url, "SELECT 0.1::float8 + 0.2 AS x", tmp_path) == [{"x": 0.1 + 0.2}]
            assert other.execute(SESSION).fetchone() == before
            other.execute("DEALLOCATE ALL")


async def test_bytes_of_any_size_pass_and_an_ended_connection_fails_no_query(server):
    url, data = f"{server.bare}?sslmode=require&application_name=ended", os.urandom(8_000_000)
    others = "FROM pg_stat_activity WHERE application_name = 'ended'"
    with closing(Database(url)) as database, stranger(server.url) as admin:
        assert await database.value("SELECT $1::bytea", data) == data
        admin.execute(f"SELECT pg_terminate_backend(pid, 10000) {others}")
        assert await database.value("SELECT 1") == 1
        with pytest.raises(LedgerDown):
            await database.fetch("SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(5)")
        assert await database.value("SELECT 2") == 2


async def test_a_query_that_is_given_up_frees_its_session(pooler, monkeypatch):
    with closing(Database(f"{pooler}/single")) as database:
        await database.fetch("SELECT")
        with monkeypatch.context() as patch, pytest.raises(LedgerDown, match="does not answer"):
            patch.setattr(ledger, "TIMEOUT_S", 0.2)
            await database.fetch("SELECT pg_sleep(600)")
        assert await database.value("SELECT 1") == 1


def test_rows_keep_their_types_and_any_other_type_becomes_text(server, tmp_path):
    with stranger(server.url) as admin:
        admin.execute("CREATE TYPE mood AS ENUM ('so so'); CREATE SEQUENCE public.counter")
    query = """SELECT 1.5 AS a, ARRAY[2, NULL] AS b, '{"so so"}'::mood[] AS c, '{"d": 1}'::jsonb
        AS d, ARRAY[md5('')::uuid] AS e, '2025-03-14 12:00Z'::timestamptz AS f, '2025-03-14'::date
        AS g, '5%' LIKE '5%' AS h;"""
    url = f"{server.url}&options=-c%20datestyle%3DGerman"
    assert list(rows_of(url, query, tmp_path)[0].values()) == [
        1.5, [2, None], ["so so"], '{"d": 1}', ["d41d8cd9-8f00-b204-e980-0998ecf8427e"],
        datetime(2025, 3, 14, 12, tzinfo=UTC), date(2025, 3, 14), True,
    ]  # fmt: skip
    with pytest.raises(MutoscopeError, match="read-only"):
        rows_of(url, "SELECT nextval('counter')", tmp_path)


@pytest.mark.parametrize(
    "query",
    [
        "sslmode=require&channel_binding=require",
        "sslmode=require&pgbouncer=true&connection_limit=1&supa=base-pooler.x",
        "ssl=true&connect_timeout=10&gssencmode=disable&target_session_attrs=read-write\n",
        "sslmode=verify-full&sslrootcert={}/ca.pem&keepalives=1&keepalives_idle=5",
        "sslrootcert=system",
    ],
)
def test_a_hosts_url_works_as_it_is_given(server, query, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(server.folder / "ca.pem"))
    own = "application_name=app&options=-c%20work_mem%3D7MB%20-c%20search_path%3Dpublic"
    asked = """SELECT concat(ssl, current_setting('application_name'), current_setting('work_mem'))
        FROM pg_stat_ssl, migrations WHERE pid = pg_backend_pid()"""
    assert value(f"{server.bare}?{own}&{query.format(server.folder)}", asked) == "tapp7MB"


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("sslmode=verify-full&sslrootcert={}/other.pem", "certificate verify failed"),
        ("sslrootcert=system", "certificate verify failed"),
        ("sslrootcert=system&sslmode=require", "weak sslmode"),
        ("sslmode=disable&channel_binding=require", "channel binding"),
        ("password=wrong", "password authentication failed"),
        ("require_auth=md5", "md5"),
        ("target_session_attrs=standby", "standby"),
        ("sslaccept=strict", "`sslaccept` is no libpq parameter"),
    ],
)
def test_a_demand_that_cannot_be_met_is_refused(server, query, cause, tmp_path):
    url = f"{server.bare}?{query.format(server.folder)}"
    with pytest.raises(LedgerDown, match=cause):
        value(url, "SELECT")
    with pytest.raises(MutoscopeError, match=cause):
        rows_of(url, "SELECT 1", tmp_path)


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*"@/:?&=%#[ ,", "Zq", "Zq"]), min_size=1).map("".join))
def test_no_part_of_a_password_is_in_an_error_or_taken_for_something_else(password):
    for url in (
        f"postgresql://ann:Zq{password}Zq@127.0.0.1:1/postgres",
        f"postgresql://ann@127.0.0.1:1/postgres?password=Zq{password}Zq",
    ):
        try:
            shown = connection_arguments(url) | {"password": None}
        except MutoscopeError as error:
            shown = traceback.format_exception(error, limit=0)
        assert "Zq" not in str(shown)
