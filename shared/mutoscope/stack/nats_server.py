"""Finds and configures a stack's own nats-server."""

import os
import shutil
import socket
from pathlib import Path

from mutoscope.bus.connection import DEFAULT_PORT
from mutoscope.errors import MutoscopeError

HOST = "127.0.0.1"
OFF_PATH = ("/usr/sbin", "/usr/local/sbin", "/usr/local/bin", "/opt/homebrew/bin")
CONFIGURATION = """\
# Written by `mutoscope up` at each start.
max_payload: 8MB
max_pending: 256MB
"""


def find_nats_server() -> str:
    found = shutil.which("nats-server", path=os.pathsep.join([*os.get_exec_path(), *OFF_PATH]))
    if found is None:
        raise MutoscopeError(
            "nats-server is not installed. Run `sudo apt-get install nats-server`, or "
            "`brew install nats-server`. `mutoscope animate --local` works without it."
        )
    return found


def choose_port(wanted: int | None) -> int:
    """0 means any free port, and None the usual one if it is free."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, DEFAULT_PORT if wanted is None else wanted))
        except OSError as error:
            if wanted is None:
                return choose_port(0)
            raise MutoscopeError(
                f"Cannot listen on port {wanted}: {error.strerror}. --port 0 picks a free one."
            ) from error
        port: int = probe.getsockname()[1]
        return port


def nats_command(folder: Path, port: int, authorization: str) -> list[str]:
    """Paths go on the command line, where they need no quoting."""
    program, configuration = find_nats_server(), folder / "nats.conf"
    configuration.write_text(CONFIGURATION + authorization)
    return [
        program, "--config", str(configuration), "--addr", HOST, "--port", str(port),
        "--jetstream", "--store_dir", str(folder), "--log", str(folder / "nats.log"),
    ]  # fmt: skip
