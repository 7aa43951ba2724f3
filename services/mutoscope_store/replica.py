"""One table in one store: it follows the table's stream, and copies a peer where that fails."""

import asyncio
import logging
import time
from contextlib import suppress

from nats.errors import Error as NatsError
from opentelemetry.trace import SpanKind

from mutoscope.bus.tracing import trace_context, tracer
from mutoscope.errors import Damaged, MutoscopeError
from mutoscope.live.streams import Extent
from mutoscope.protocol.stream import Batch, Entry, Padding, Standing
from mutoscope.protocol.tokens import Token
from mutoscope.sequences.layout.manifest import table_folder
from mutoscope.sequences.reading.folder import NoTable
from mutoscope.sequences.reading.state import State
from mutoscope.sequences.writing.appender import Appender
from mutoscope_store import obtaining
from mutoscope_store.compactor import Compactor
from mutoscope_store.surroundings import Surroundings

log = logging.getLogger(__name__)

UPKEEP_EVERY_S, CATCH_UP_EVERY_S, RETRY_S = 0.25, 0.05, 2.0
MOST_LOST = 100_000


class Gap(MutoscopeError):
    """The folder lacks something that the stream cannot give."""


def _without_table() -> Standing:
    return Standing("", 0, 0, 0, 0, 0, 0)


class Replica:
    """`trouble` is why it is stuck, and `unfit` why it must answer no read."""

    def __init__(self, name: str, around: Surroundings) -> None:
        self.standing = _without_table()
        self.trouble: str | None = None
        self.unfit: str | None = None
        self.behind = 0
        self._name, self._around = name, around
        self._folder = table_folder(around.folder.path, name)
        self._appender: Appender | None = None
        self._compactor = Compactor(self._folder, around, self.nudge)
        self._wake, self._is_nudged = asyncio.Event(), False
        self._next: asyncio.Future[None] = asyncio.Future()
        self._upkeep_s = self._copied_s = 0.0
        around.link.spawn(self._run())

    def nudge(self) -> None:
        self._is_nudged = True
        self._wake.set()

    def next_step(self) -> asyncio.Future[None]:
        self._wake.set()
        return self._next

    async def catch_up(self) -> None:
        """Until it is level with its replicas, or stuck. A copy or a fold takes several steps."""
        await self.next_step()
        while not self.trouble and (self.unfit or self._lacks_a_version()):
            await asyncio.sleep(CATCH_UP_EVERY_S)
            await self.next_step()

    def _lacks_a_version(self) -> bool:
        return any(
            theirs.identity == self.standing.identity and theirs.version > self.standing.version
            for _, theirs in self._around.replicas(self._name)
        )

    async def _run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            done, self._next, trouble = self._next, asyncio.Future(), self.trouble
            try:
                await self._step()
                trouble = self.unfit = None
            except NatsError:
                pass
            except Exception as error:
                trouble = await self._mend(error)
            if trouble and trouble != self.trouble:
                log.error("The table %s is stuck. %s", self._name, trouble)
            self.trouble = self.standing.trouble = trouble
            done.set_result(None)

    async def _step(self) -> None:
        around, is_nudged, self._is_nudged = self._around, self._is_nudged, False
        state = await self._obtained()
        if state is None:
            self.standing = _without_table()
            return
        manifest = state.manifest
        try:
            await around.announce(manifest.schema(Token(manifest.version, state.serial)))
            extent = around.extents.get(manifest.identity)
            if is_nudged or not extent or extent.last != max(state.serial, extent.base):
                extent = await around.streams.extent(manifest.identity)
            if extent:
                state = await self._follow(state, extent)
        finally:
            self._stand(state)
        await self._compare()
        self._compactor.consider(state, self.standing, extent)
        if extent and time.monotonic() - self._upkeep_s > UPKEEP_EVERY_S:
            self._upkeep_s = time.monotonic()
            if self._appender and self._appender.durable < self._appender.serial:
                await asyncio.to_thread(self._appender.sync)
                self._stand(state)
            await around.purge(extent)
        self._compactor.check()

    async def _obtained(self) -> State | None:
        """The table as it is, once it is the latest table of its name."""
        state, listing = await self._state(), self._around.listings.get(self._name)
        if not listing or (state and state.manifest.identity >= listing.schema.identity):
            return state
        if await obtaining.from_writer(self._folder, listing, self._around):
            self._around.has_news.set()
            return await self._state()
        if state is None:
            self.standing = _without_table()
        raise (Damaged if state else Gap)(
            f"The bus lists a table {self._name} that this store lacks. If no replica has it, "
            "load it anew, or run `mutoscope events restore --replace`."
        )

    async def _state(self) -> State | None:
        with suppress(NoTable):
            return await asyncio.to_thread(self._around.folder.state, self._name)
        return None

    async def _follow(self, state: State, extent: Extent) -> State:
        manifest = state.manifest
        if self._appender and (self._appender.live.name != manifest.live or state.damage):
            self._appender = None
        if not self._appender:
            is_idle = (
                extent.last == max(manifest.folded, extent.base) and state.serial == manifest.folded
            )
            if is_idle and not state.damage:
                return state
            self._appender = await asyncio.to_thread(Appender, self._folder, extent.first)
        appender = self._appender
        if extent.first > max(appender.serial, extent.base) + 1:
            raise Gap(
                f"This store has read {self._name} up to record {appender.serial}, and the stream "
                f"now begins at {extent.first}. It needs a replica, or `events restore --replace`."
            )
        await self._fill_lost(extent, appender.serial)
        while max(appender.serial, extent.base) < extent.last and not self._compactor.is_swamped(
            state
        ):
            self.behind = extent.last - max(appender.serial, extent.base)
            entries = await self._around.streams.read(extent, appender.serial)
            state = await asyncio.to_thread(self._apply, appender, entries)
            self._stand(state)
            self._compactor.consider(state, self.standing, extent)
            if not all(isinstance(entry.record, Batch) for entry in entries):
                self._around.has_news.set()  # a writer is waiting
        self.behind = max(extent.last - max(appender.serial, extent.base), 0)
        return state

    async def _fill_lost(self, extent: Extent, serial: int) -> None:
        """After a power cut the server may have less than we do, and would use serials again."""
        if serial - extent.last > MOST_LOST:
            raise MutoscopeError(
                f"The stream of {self._name} is far older than this store. Delete it."
            )
        for _ in range(serial - extent.last):
            await self._around.streams.publish(extent, Padding())

    def _apply(self, appender: Appender, entries: list[Entry]) -> State:
        spans = [
            tracer.start_span("apply events", trace_context(e.trace), SpanKind.CONSUMER)
            for e in entries
            if isinstance(e.record, Batch)
        ]
        try:
            appender.append(entries)
            return self._around.folder.state(self._name)  # now, so that no scan waits for it
        finally:
            for span in spans:
                span.end()

    def _stand(self, state: State) -> None:
        manifest, appender, old = state.manifest, self._appender, self.standing
        self.standing = new = Standing(
            identity=manifest.identity,
            version=manifest.version,
            applied=state.serial,
            durable=max(appender.durable if appender else 0, manifest.folded),
            folded=self._compactor.finished(manifest.folded, old),
            ordered=max(appender.ordered if appender else 0, manifest.ordered),
            forgotten=len(state.hidden),
            trouble=self.trouble,
        )
        if (new.identity, new.folded) != (old.identity, old.folded):
            self._around.has_news.set()

    async def _compare(self) -> None:
        """A load or a forget that was made in a replica's own folder is not in the stream."""
        ours = self.standing
        for address, theirs in self._around.replicas(self._name):
            if theirs.identity == ours.identity and theirs.applied <= ours.applied:
                if theirs.version > ours.version and ours.folded >= ours.ordered:
                    raise Gap(f"A replica has version {theirs.version} of {self._name}.")
                if theirs.forgotten > ours.forgotten:
                    await obtaining.notes_from(address, self._folder, self._around)

    async def _mend(self, error: Exception) -> str | None:
        """Returns what is wrong still."""
        if not isinstance(error, MutoscopeError | OSError):
            log.exception("The table %s met a fault in the store.", self._name)
        ours = self.standing
        if self._appender and not self._appender.is_sound:
            self._appender = None
        peers = [
            address
            for address, theirs in self._around.replicas(self._name)
            if (theirs.identity, theirs.version, theirs.applied)
            > (ours.identity, ours.version, ours.applied)
            or (
                theirs.identity == ours.identity
                and isinstance(error, Damaged)
                and theirs.folded >= ours.ordered
            )
        ]
        self.unfit = str(error) if peers or isinstance(error, Gap) else None
        if (
            not (peers and isinstance(error, Gap | Damaged))
            or time.monotonic() - self._copied_s < RETRY_S
        ):
            return str(error)
        log.info("Copying %s from %s. %s", self._name, peers[0], error)
        self.trouble = ours.trouble = None  # so that the stream waits for us, and writers do
        try:
            await obtaining.from_replica(peers[0], self._folder, self._around)
        except (MutoscopeError, OSError) as failure:
            return str(failure)
        finally:
            self._copied_s = time.monotonic()
        self._compactor.forgive()
        self.nudge()
        return None
