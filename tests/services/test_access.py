"""Each role's refusals on a stack's own server, and TLS and credential files on an outside one."""

import asyncio
import base64
import json
import os
import subprocess
from contextlib import asynccontextmanager

import msgspec
import nats
import nkeys
import pytest
import trustme

import mutoscope
from fleet import command, wait_for
from histories import Twin, make_events
from mutoscope import MutoscopeError
from mutoscope.protocol import subjects
from mutoscope.protocol.internal import Report, Route, Routes
from mutoscope.sequences import Store
from mutoscope.stack import nats_server
from samples import TINY, frames_of, noise, saved

CLAIM = msgspec.msgpack.encode(Report("impostor", "forged", "token", 1.0))
TABLE = msgspec.msgpack.encode(Routes("impostor", {"forged": Route({"elsewhere": 1.0}, [])}))


@asynccontextmanager
async def connected(url):
    """The connection, and a function that gives what the server has denied it so far."""
    errors = []

    async def on_error(error):
        errors.append(str(error))

    async def denied():
        await bus.flush()
        await bus.flush()
        return [error.split('"')[1] for error in errors if "permissions violation" in error]

    async with await nats.connect(url, error_cb=on_error, allow_reconnect=False) as bus:
        yield bus, denied


def test_the_bus_wants_credentials(stack):
    url = stack.facts["nats_url"]
    for wrong in ("nats://" + url.partition("@")[2], url.replace("client:", "service:")):
        with (
            pytest.raises(MutoscopeError, match="refused the credentials"),
            mutoscope.connect_blocking(wrong),
        ):
            pass


@pytest.mark.parametrize("role", ["nats_url", "reader_nats_url"])
async def test_no_caller_can_claim_a_job_forge_a_table_or_listen_in(stack, role):
    sent = {
        subjects.REPORT.subject("local"): CLAIM,
        subjects.TABLE.subject("local"): TABLE,
        subjects.STOP.subject("all"): b"",
        "_MUTOSCOPE.reply": b"",
        "_INBOX.reply": b"",
        "$KV.mutoscope-jobs-local.key": b"",
        "$JS.API.STREAM.MSG.GET.KV_mutoscope-jobs-local": b"",
        "$JS.API.STREAM.DELETE.OBJ_mutoscope-files-local": b"",
        "$JS.API.DIRECT.GET.OBJ_mutoscope-files-local": b"",
    }
    heard = [">", "_MUTOSCOPE.>", subjects.animate("local"), subjects.ASSIGN.subject("*")]
    heard += [subjects.CHUNK.subject("*"), subjects.FIND.subject("store")]
    async with connected(stack.facts[role]) as (bus, denied):
        for subject, body in sent.items():
            await bus.publish(subject, body)
        for subject in heard:
            await bus.subscribe(subject)
        assert await denied() == [subject.lower() for subject in (*sent, *heard)]
    assert "forged" not in stack.call("GET", "/v1/fleet").text


async def test_a_client_cannot_have_jetstream_forge_a_claim_for_it(stack):
    target, chunk = subjects.REPORT.subject("local"), "$O.mutoscope-files-local.C.claim"
    consumer = {"deliver_subject": target, "filter_subject": chunk, "ack_policy": "none"}
    async with (
        connected(stack.facts["nats_url"]) as (bus, _),
        connected(stack.facts["admin_nats_url"]) as (admin, _),
    ):
        reports = await admin.subscribe(target)
        await admin.flush()
        await bus.request(chunk, CLAIM)
        stream = "OBJ_mutoscope-files-local"
        body = json.dumps({"stream_name": stream, "config": consumer}).encode()
        await bus.request(f"$JS.API.CONSUMER.CREATE.{stream}", body)
        while (await reports.next_msg(10)).data != CLAIM:  # the server does deliver it
            pass
    assert "forged" not in stack.call("GET", "/v1/fleet").text


async def test_only_a_reader_reads_sequences_and_no_client_overhears_it(stack):
    (twin := Twin(stack.folder / "store", "private")).load(make_events(0, 50))

    def scan(url):
        with Store.connect(url, flight=False) as store:
            # So many users that the store pulls the rest of the call from the reader.
            return store.table("private").scan(["ann"] + ["nobody"] * 50_000).offsets[-1]

    async with connected(stack.facts["nats_url"]) as (bus, denied):
        everything = await bus.subscribe("_INBOX.>")
        await bus.publish(subjects.FIND.subject("store"), b"\xc0", "_INBOX.mine")
        assert await denied() == [subjects.FIND.subject("store")]
        events = await asyncio.to_thread(scan, stack.facts["reader_nats_url"])
        await bus.flush()
        assert events == len(twin.history("ann")) > 0 and everything.pending_msgs == 0
    with pytest.raises(MutoscopeError, match="may not read sequences"):
        scan(stack.facts["nats_url"])


def test_a_client_sends_large_files_and_neither_drains_nor_runs_a_service(stack):
    options = {"size": 768, "frames": 12, "format": "gif", "params": {"noise": True}}
    with mutoscope.connect_blocking(stack.facts["nats_url"]) as client:
        video = client.animate(saved(noise(1500, 1500), compress_level=0), "", **options).video
    assert len(video) > 6.3e6 and len(frames_of(video)) == 12
    for arguments in (["drain", "local"], ["run", "router"]):
        done = command(*arguments, MUTOSCOPE_NATS_URL=stack.facts["reader_nats_url"])
        assert done.returncode == 1 and done.stderr.count("\n") == 1
        assert "admin_nats_url" in done.stderr
    assert stack.command("drain", "local", "--undo").returncode == 0


def new_pair(prefix):
    seed = nkeys.encode_seed(os.urandom(32), prefix)
    return seed.decode(), nkeys.from_seed(seed)


def jwt(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    names = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, names | {"nats": claims | {"version": 2}}
    signed = ".".join(encoded(json.dumps(part).encode()) for part in parts)
    return f"{signed}.{encoded(issuer.sign(signed.encode()))}"


def test_tls_and_a_credentials_file_work_on_an_outside_server(fleet, tmp_path):
    (_, operator), (_, account), (seed, user) = map(
        new_pair, (nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER)
    )
    unlimited = {"subs": -1, "data": -1, "payload": -1}
    account_jwt = jwt(operator, account, type="account", limits=unlimited | {"conn": -1})
    (tmp_path / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{jwt(account, user, type='user', **unlimited)}\n"
        f"------END NATS USER JWT------\n\n-----BEGIN USER NKEY SEED-----\n{seed}\n"
        "------END USER NKEY SEED------\n"
    )
    (ca := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    both = ca.issue_cert("127.0.0.1")
    both.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    both.private_key_pem.write_to_path(tmp_path / "key.pem")
    (tmp_path / "outside.conf").write_text(
        f'operator: "{jwt(operator, operator, type="operator")}"\nresolver: MEMORY\n'
        f'resolver_preload: {{ {account.public_key.decode()}: "{account_jwt}" }}\n'
        'tls { cert_file: "cert.pem", key_file: "key.pem", ca_file: "ca.pem", verify: true }\n'
    )
    plain_url, port = fleet.url, nats_server.choose_port(0)
    flags = ["-c", "outside.conf", "-a", "127.0.0.1", "-p", str(port), "-l", "outside.log"]
    (log := tmp_path / "outside.log").touch()
    fleet.processes.append(subprocess.Popen([nats_server.find_nats_server(), *flags], cwd=tmp_path))
    wait_for(lambda: "Server is ready" in log.read_text())

    def url(server=f"tls://127.0.0.1:{port}", **changes):
        files = {"creds": "user.creds", "ca": "ca.pem", "cert": "cert.pem", "key": "key.pem"}
        pairs = [f"{k}={tmp_path / v}" for k, v in (files | changes).items() if v]
        return f"{server}?{'&'.join(pairs)}"

    fleet.url = url()
    fleet.start("gateway", "router", "worker --model sleep:0")
    with mutoscope.connect_blocking(url()) as client:
        assert client.animate(TINY, "").video
    for wrong, cause in (
        (url(creds=None), "refused the credentials"),
        (url(creds="ca.pem"), "no NATS credentials file"),
        (url(ca=None), "no secure connection"),
        (url(ca="missing.pem"), "Cannot read"),
        (url(key="ca.pem"), "TLS files"),
        (url(password="x"), "only these files"),
        (url(plain_url), "no secure connection"),
    ):
        with pytest.raises(MutoscopeError, match=cause), mutoscope.connect_blocking(wrong):
            pass
