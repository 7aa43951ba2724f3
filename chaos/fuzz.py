"""python -m chaos.fuzz [NAME...]: runs each parser under atheris, in a process of its own."""

import argparse
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import atheris

SOURCE = Path(find_spec("mutoscope").origin).parent
KERNELS = [  # numba cannot compile what has been instrumented
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
    for path in SOURCE.rglob("*.py")
    if re.search(r"^@(kernel|intrinsic)", path.read_text(), re.MULTILINE)
]

with atheris.instrument_imports(include=["mutoscope", "tomllib"], exclude=KERNELS):
    from chaos.parsers import PARSERS
    from mutoscope import MutoscopeError


def fuzz(name: str, flags: list[str]) -> None:
    parse, first = PARSERS[name]

    def one(data: bytes) -> None:
        with suppress(MutoscopeError):
            parse(data)

    one(first)
    atheris.Setup([name, *flags], one)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Of: {', '.join(PARSERS)}.")
    parser.add_argument("--seconds", type=int, default=30, help="for each")
    given, failed = parser.parse_args(), False
    for name in given.names or PARSERS:
        with tempfile.TemporaryDirectory() as corpus:
            Path(corpus, "first").write_bytes(PARSERS[name][1] or bytes(40))
            flags = [
                f"-max_total_time={given.seconds}",
                "-timeout=20",
                f"-artifact_prefix={corpus}/",
            ]
            command = [sys.executable, "-m", __spec__.name, "--one", name, *flags, corpus]
            done = subprocess.run(
                command, stdout=-1, stderr=subprocess.STDOUT, text=True, errors="replace"
            )
        failed |= bool(done.returncode)
        runs = re.search(r"Done (\d+) runs", done.stdout)
        print(
            f"{name}: {f'{int(runs[1]):,} inputs, no fault' if runs else done.stdout[-2500:]}",
            flush=True,
        )
    sys.exit(failed)


if __name__ == "__main__":
    fuzz(sys.argv[2], sys.argv[3:]) if sys.argv[1:2] == ["--one"] else main()
