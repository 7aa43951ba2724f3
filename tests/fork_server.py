"""Starts `mutoscope` by forking a process that has imported it already.

Most of what a service or a command costs a test is its imports. A fork is a process like any other,
with its own pid, variables and files. But it shows the server's parent, command line and memory, so
a test of those uses `subprocess.Popen`.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from types import SimpleNamespace

MUTOSCOPE = [sys.executable, "-m", "mutoscope"]
MODULES = """
    boto3 duckdb mutoscope.cli.animate mutoscope.cli.events mutoscope.cli.jobs mutoscope.cli.keys
    mutoscope.cli.run mutoscope.cli.status mutoscope.cli.up mutoscope.stack.launcher
    mutoscope_aggregator mutoscope_connector mutoscope_gateway mutoscope_router mutoscope_store
    mutoscope_worker numpy.random opentelemetry.exporter.prometheus opentelemetry.sdk.metrics
    opentelemetry.sdk.trace pandas pyarrow.dataset pyarrow.parquet rich.progress
"""
# Python and the libraries have read these by the time of a fork.
READ_AT_START = ("ARROW_", "LANG", "LC_", "NUMBA_", "PYTHON", "SSL_", "TMPDIR", "TZ")

VARIABLES = dict(os.environ)  # before any test has changed one

_server, _starting = None, threading.Lock()


def spawn(arguments, **options):
    """As `subprocess.Popen`, which starts whatever a fork cannot stand for."""
    if (
        sys.platform == "linux"
        and arguments[:3] == MUTOSCOPE
        and _read_at_start(options["env"]) == _running().variables
    ):
        return Fork(arguments[3:], **options)
    return subprocess.Popen(arguments, **options)


class Fork:
    """The server sends its pid when it has begun, and its exit status when it has ended."""

    def __init__(self, arguments, env, stdin=None, stdout=None, stderr=None, process_group=None):
        self.returncode, self._lock = None, threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.connect(_server.address)
        group = os.getpgrp() if process_group is None else process_group
        order = [arguments, dict(env), os.getcwd(), group, _server.variables]  # noqa: PTH109
        with open(os.devnull, "r+b") as null:  # noqa: PTH123
            given = (null if f == subprocess.DEVNULL else f for f in (stdin, stdout, stderr))
            files = [file.fileno() if file else own for own, file in enumerate(given)]
            socket.send_fds(self._socket, [json.dumps(order, default=str).encode()], files)
        self.pid = int(self._socket.recv(16))

    def poll(self):
        with self._lock, suppress(BlockingIOError):
            if self.returncode is None:
                self.returncode = int(self._socket.recv(16, socket.MSG_DONTWAIT))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None:
            (ended := select.poll()).register(self._socket, select.POLLIN)
            if not ended.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(MUTOSCOPE, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._socket.close()


def _read_at_start(env):
    return {k: v for k, v in env.items() if k.startswith(READ_AT_START) and k != "PYTHONPATH"}


def _running():
    """This process's server, which ends once this process does."""
    global _server
    with _starting:
        if not _server:
            atexit.register((folder := tempfile.TemporaryDirectory()).cleanup)
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(address := f"{folder.name}/socket")
                listener.listen()
                process = subprocess.Popen(
                    [sys.executable, "-P", __file__, str(listener.fileno())],
                    env=VARIABLES,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                )
            atexit.register(process.communicate)
            _server = SimpleNamespace(address=address, variables=_read_at_start(VARIABLES))
    return _server


def _serve(listener):
    """Returns only in a fork, with its caller's connection."""
    forks = {}  # the pid and the caller of each, by a descriptor that shows its end
    while True:
        ready = select.select([sys.stdin, listener, *forks], [], [])[0]
        if sys.stdin in ready:
            os._exit(0)
        for ended in forks.keys() & ready:
            pid, caller = forks.pop(ended)
            os.close(ended)
            with caller, suppress(ConnectionError):
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                caller.send(b"%d" % status)
        if listener in ready:
            caller, _ = listener.accept()
            if not (pid := os.fork()):
                listener.close()
                for ended, (_, other) in forks.items():
                    os.close(ended)
                    other.close()
                return caller
            forks[os.pidfd_open(pid)] = pid, caller


def _become(caller):
    """Takes on all that `python -m mutoscope` would have begun with."""
    global _server
    with caller:
        order, files, *_ = socket.recv_fds(caller, 2**20, 3)
        arguments, env, folder, group, variables = json.loads(order)
        for own, file in enumerate(files):
            os.dup2(file, own)
            os.close(file)
        os.setpgid(0, group)
        _server = SimpleNamespace(address=caller.getsockname(), variables=variables)
        caller.send(b"%d" % os.getpid())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:], sys.orig_argv = arguments, [*MUTOSCOPE, *arguments]
    sys.path[:0] = [folder, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]


if __name__ == "__main__":
    gc.disable()
    for module in MODULES.split():
        importlib.import_module(module)
    # A stack's services are forks too.
    sys.modules["mutoscope.stack.children"].subprocess = SimpleNamespace(
        **vars(subprocess) | {"Popen": spawn}
    )
    sys.modules["numba"].njit(lambda: 0)()  # it imports the rest of itself for the first kernel
    gc.freeze()
    gc.enable()
    _become(_serve(socket.socket(fileno=int(sys.argv[1]))))
    runpy.run_module("mutoscope", run_name="__main__", alter_sys=True)
