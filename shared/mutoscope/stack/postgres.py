"""A stack's own PostgreSQL cluster, in DIR/postgres.

PostgreSQL refuses to run as root, and another user cannot enter a private DIR. So for root,
DIR/postgres is a link to a folder under /var/lib/mutoscope.
"""

import os
import pwd
import secrets
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from mutoscope.durability import make_durable
from mutoscope.errors import MutoscopeError
from mutoscope.ledger.keys import new_secret
from mutoscope.stack.nats_server import HOST

NAME, LOG = "postgres", "postgres.log"
SYSTEM_FOLDER = Path("/var/lib/mutoscope")
PLACES = ("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "opt/homebrew/opt/postgresql*/bin",
          "usr/local/opt/postgresql*/bin")  # fmt: skip
ROLE = "mutoscope"
NOT_INSTALLED = (
    "PostgreSQL is not installed, so the stack runs without the ledger, background jobs and API "
    "keys other than the operator's. Run `sudo apt-get install postgresql`, or `brew install "
    "postgresql`."
)


def installations() -> dict[int, Path]:
    """The folder of each major version's programs."""
    folders = [folder for place in PLACES for folder in Path("/").glob(place)]
    folders += [Path(found).resolve().parent] if (found := shutil.which("initdb")) else []
    versions = {}
    for folder in folders:
        if (folder / "initdb").exists():
            words = subprocess.check_output([folder / "initdb", "--version"], text=True).split()
            versions[int(words[2].partition(".")[0].removesuffix("devel"))] = folder
    return versions


class Cluster:
    """`as_owner` are the arguments with which Popen runs one of its programs."""

    def __init__(self, folder: Path, programs: dict[int, Path], group: int) -> None:
        self.as_owner: dict[str, Any] = {"cwd": "/"}
        self._home = _home(folder / NAME)
        self._data = self._home / "data"
        if os.geteuid() == 0:
            owner = self._home.stat()
            self.as_owner |= {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}
        if not self._data.exists():
            self._create(programs[max(programs)], group)
        version = int((self._data / "PG_VERSION").read_text())
        if version not in programs:
            raise MutoscopeError(
                f"The ledger in {self._home} needs PostgreSQL {version}. Install that version, "
                "or move the ledger to a later one with pg_upgrade."
            )
        self._program = programs[version] / "postgres"
        _forget_zombie(self._data / "postmaster.pid")

    def url(self, port: int) -> str:
        password = (self._home / "password").read_text()
        return f"postgresql://{ROLE}:{password}@{HOST}:{port}/postgres?sslmode=disable"

    def command(self, port: int) -> list[str]:
        """Over TCP alone, as a socket's path must be short. A reused log keeps deleted rows."""
        return [
            str(self._program), "-D", str(self._data), "-h", HOST, "-p", str(port), "-k", "",
            "-c", "dynamic_shared_memory_type=mmap", "-c", "wal_recycle=off",
        ]  # fmt: skip

    def _create(self, programs: Path, group: int) -> None:
        draft, password, owner = self._home / "draft", self._home / "password", self._home.stat()
        shutil.rmtree(draft, ignore_errors=True)
        password.touch(0o600)
        password.write_text(new_secret())
        os.chown(password, owner.st_uid, -1)
        make_durable(password)  # the only way into the cluster
        flags = ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", f"--username={ROLE}"]
        done = subprocess.run(
            [programs / "initdb", *flags, f"--pwfile={password}", draft],
            capture_output=True, text=True, process_group=group, **self.as_owner,
        )  # fmt: skip
        if done.returncode:
            raise MutoscopeError(f"PostgreSQL could not make its cluster: {done.stderr.strip()}")
        draft.rename(self._data)
        make_durable(self._home)  # or the next start could take the ledger for a draft


def remove_cluster(folder: Path) -> None:
    """Deleting DIR alone would leave root's cluster behind."""
    if (home := folder / NAME).is_symlink() and home.resolve().parent == SYSTEM_FOLDER.resolve():
        shutil.rmtree(home.resolve(), ignore_errors=True)


def _forget_zombie(lock: Path) -> None:
    """PostgreSQL takes a killed server for a live one, for as long as nobody has reaped it."""
    with suppress(OSError):
        pid = lock.read_text().partition("\n")[0]
        if "State:\tZ" in Path("/proc", pid, "status").read_text():
            lock.unlink()


def _home(home: Path) -> Path:
    if home.is_symlink() and not home.exists():
        raise MutoscopeError(
            f"The ledger's cluster, {home.readlink()}, is missing. Put it back, or delete the link "
            f"{home} to start an empty ledger."
        )
    if os.geteuid() == 0 and not home.exists():
        if not SYSTEM_FOLDER.exists():
            SYSTEM_FOLDER.mkdir(exist_ok=True)
            SYSTEM_FOLDER.chmod(0o755)  # whatever the umask
        (target := SYSTEM_FOLDER / secrets.token_hex(8)).mkdir(0o700)
        users = {user.pw_name: user for user in pwd.getpwall()}
        owner = users.get("postgres") or users["nobody"]
        os.chown(target, owner.pw_uid, owner.pw_gid)
        home.symlink_to(target)
    home.mkdir(0o700, exist_ok=True)
    return home.resolve()
