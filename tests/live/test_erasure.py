"""`events forget` and `compact` on a stack, with its streams and its ledger."""

import json
import signal
from itertools import islice

import pyarrow as pa
import pytest

import mutoscope
from fleet import command, wait_for
from histories import at, files_with
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, load_events
from stacks import Stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    flags = ("--replicas", "2", "--max-wait", "3600")
    with Stack(tmp_path_factory.mktemp("forgetting"), *flags) as started:
        yield started


def holders(stack, *texts):
    folders = (stack.folder, (stack.folder / "postgres").resolve())
    return {path for each in folders for path in files_with(each, *texts)}


def animate(stack, user):
    """In the background, so that the ledger keeps its video."""
    job_id = stack.background(user=user, prompt=f"wish of {user}")
    stack.until(job_id, "succeeded")
    return job_id


def jobs_of(stack, user):
    return stack.sql('SELECT count(*) FROM jobs WHERE "user" = $1', user)[0][0]


def load(stack, table, keys, **options):
    events = {"key": keys, "time": [at(0)] * len(keys), "note": [f"note on {k}" for k in keys]}
    url = stack.facts["admin_nats_url"]
    return load_events(pa.table(events), url, table, user="key", time="time", **options)


def test_a_stack_with_no_tables_forgets_jobs_and_videos_and_erases_them(stack):
    hers, his = animate(stack, "zelda"), animate(stack, "yann")
    stack.sql("CHECKPOINT")
    assert holders(stack, "zelda") and stack.job(hers, then="/video").status_code == 200
    done = stack.command("events", "forget", "zelda", "xena", "--json")
    assert json.loads(done.stdout) == {
        "table": None, "forgotten": 1, "not_found": ["xena"], "tables": [],
    }  # fmt: skip
    assert [stack.job(each, then="/video").status_code for each in (hers, his)] == [404, 200]
    done = stack.command("events", "compact")
    assert (done.returncode, done.stderr, holders(stack, "zelda")) == (0, "", set())
    assert load(stack, "clicks", ["zelda", "xena", "yann", "wilhelmina"]).events == 2


def test_what_is_forgotten_in_a_table_of_items_is_nobody_in_the_ledger(stack):
    animate(stack, "1")
    load(stack, "items", ["1", "2"], keyed_by="item")
    for line in (["forget", "1", "--table", "items"], ["compact", "--table", "items"], ["compact"]):
        assert stack.command("events", *line).returncode == 0
    assert jobs_of(stack, "1") == 1 and holders(stack, "note on 1") == set()


def test_a_stores_folder_leads_to_its_running_stack(stack):
    animate(stack, "wilhelmina")
    with mutoscope.connect_blocking(stack.facts["nats_url"]) as client:
        client.send_events(
            "clicks", [{"key": "wilhelmina", "time": at(1), "note": "live wilhelmina"}]
        )
    stack.sql("CHECKPOINT")
    places = {part for path in holders(stack, "wilhelmina") for part in path.parts}
    assert places >= {"jetstream", "store", "shards-1", "pg_wal", "base"}
    done = command("events", "forget", "wilhelmina", "--store", stack.folder / "store")
    assert done.stdout.startswith("Users forgotten: 1.") and jobs_of(stack, "wilhelmina") == 0
    done = command("events", "compact", "--store", stack.folder / "shards-1" / "0.1")
    assert (done.returncode, done.stderr, holders(stack, "wilhelmina")) == (0, "", set())


def test_a_stopped_stacks_folder_is_refused_with_the_commands_to_run(stack):
    stack.stop(signal.SIGTERM)
    store = stack.folder / "store"
    for line, folder in (
        (["forget", "yann"], store),
        (["compact", "--table", "clicks"], store),
        (["compact"], stack.folder / "shards-1" / "0.1"),
    ):
        done = command("events", *line, "--store", folder)
        assert (done.returncode, done.stdout) == (1, "")
        assert f"mutoscope up --data {stack.folder}" in done.stderr
        assert f"mutoscope events {line[0]} --data {stack.folder}" in done.stderr
    assert Store.open(store).table("clicks").scan(["yann"]).offsets[-1] == 1


def test_a_ledger_that_is_switched_off_is_not_taken_for_none(stack):
    stack.start("--no-ledger", "--workers", "0")
    done = stack.command("events", "forget", "yann")
    stack.stop(signal.SIGTERM)
    assert done.returncode == 1 and "--no-ledger" in done.stderr


def test_the_table_of_jobs_leaves_out_those_forgotten_before_it_and_their_rows_reach_no_trainer(
    stack,
):
    stack.start("--record", "jobs")
    for user in ("xena", "vera", "ugo"):
        animate(stack, user)
    wait_for(lambda: stack.sql("SELECT count(*) FROM rows") == [(3,)], 10)
    with Store.connect(stack.facts["reader_nats_url"]) as store:
        assert store.tables() == ["clicks", "items", "jobs"]
        table = store.table("jobs")
        wait_for(lambda: table.scan(["xena", "vera", "ugo"]).offsets.tolist() == [0, 0, 1, 2], 10)
        dataset = JoinedDataset(table, stack.facts["postgres_url"])
        assert stack.command("events", "forget", "vera").returncode == 0
        (batch,) = dataset
        assert table.text("user", batch.rows["user"]).tolist() == ["ugo"]
    assert stack.command("events", "compact").returncode == 0
    assert holders(stack, "wish of xena", "wish of vera") == set()


@pytest.mark.filterwarnings("error:.*rows have gone")
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_ledgers_rows_resume_exactly_after_labels_and_a_forget(stack, shuffle):
    name, first = f"rated{shuffle:d}", 1000 * (1 + shuffle)
    load(stack, name, list(range(first, first + 10)))
    with Store.connect(stack.facts["reader_nats_url"]) as store:
        table = store.table(name)
        stack.sql(
            """INSERT INTO rows (entry, job_id, caller, sequences, "user", time, token, prompt)
            SELECT n::text, n::text, '', $3, (n % 10 + $2)::text, now(), $1, ''
            FROM generate_series($2::int, $2 + 59) n""",
            table.token, first, name,
        )  # fmt: skip

        def make(state=None):
            made = JoinedDataset(table, stack.facts["postgres_url"], batch_size=7, shuffle=shuffle)
            if state:
                made.load_state_dict(state)
            return made

        def rows(batches):
            return [
                pair
                for b in batches
                for pair in zip(*(b.rows[k].tolist() for k in ("user", "job_id")), strict=True)
            ]

        whole = rows(dataset := make())
        rows(islice(dataset, 3))
        stack.sql("UPDATE rows SET saved = true")
        assert rows(make(dataset.state_dict())) == whole[21:]
        gone = whole[20][0]
        assert stack.command("events", "forget", gone).returncode == 0
        assert rows(make(dataset.state_dict())) == [row for row in whole[21:] if row[0] != gone]
