"""Builds a load's parts on a Dask cluster. Its workers need Mutoscope, and no shared disk."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.segment.builder import HERE, Builders, Part, Task, build_part

CONNECT_TIMEOUT_S = 10
MOST_AT_ONCE = 64  # each waits in the loader's memory, packed


@contextmanager
def builders_at(scheduler: str | None) -> Iterator[Builders]:
    if scheduler is None:
        yield HERE
        return
    try:
        import distributed
    except ImportError:
        raise MutoscopeError("--scheduler needs Dask. Run: pip install '.[dask]'") from None
    try:
        client = distributed.Client(scheduler, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MutoscopeError(f"No Dask scheduler answers at {scheduler}: {error}") from error

    def build(task: Task, path: Path) -> Part | None:
        # The part's bytes travel within its task, so the scheduler can give it to another worker.
        try:
            part, content = client.submit(_build_away, _Opaque(task), pure=False).result()
        except Exception as error:  # whatever a worker raised, or Dask's word that it is lost
            raise MutoscopeError(f"Dask could not build part {task.number}: {error!r}") from error
        if part:
            path.write_bytes(content)
        return part

    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        if not (threads := sum(client.nthreads().values())):
            raise MutoscopeError(f"The Dask scheduler at {scheduler} has no workers.")
        yield Builders(build, min(2 * threads, MOST_AT_ONCE))


class _Opaque:
    """Dask would take a tuple that begins with a callable for a task of its own."""

    def __init__(self, task: Task) -> None:
        self.task = task


def _build_away(wrapped: _Opaque) -> tuple[Part | None, bytes]:
    with tempfile.TemporaryDirectory(prefix="mutoscope-") as folder:
        part = build_part(wrapped.task, path := Path(folder, "part.sst"))
        return part, path.read_bytes() if part else b""
