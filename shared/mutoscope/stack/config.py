"""What a stack is made of, and so which services it starts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mutoscope.stack.stores import store_folder


@dataclass(frozen=True, kw_only=True)
class StackConfig:
    folder: Path
    regions: list[str]
    workers: int  # of each model, in each region
    models: dict[str, list[str]]  # the flags of each one's workers, by its name
    declared: list[str]  # each --declare of the gateways
    gpus: list[list[str]]  # in sets for one worker each
    ranks: int
    shards: int
    replicas: int
    port: int | None
    http_port: int | None
    ledger: bool
    settings: dict[str, str]  # MUTOSCOPE_* variables for every service

    @property
    def all_ranks(self) -> int:
        return len(self.regions) * len(self.models) * self.workers * self.ranks

    def services(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each one's name, region and flags. The first is the gateway that `stack.json` names."""
        declared = [f"--declare={each}" for each in self.declared]
        for region in self.regions:
            yield "gateway", region, [f"--model={next(iter(self.models))}", *declared]
            yield "router", region, []
            for flags in [*self.models.values()] * self.workers:
                yield "worker", region, flags
            if region == self.regions[0]:
                yield "aggregator", region, []
                yield from (("store", region, flags) for flags in self._stores())
                yield "connector", region, []

    def _stores(self) -> Iterator[list[str]]:
        for shard in range(self.shards):
            for replica in range(self.replicas):
                folder = store_folder(self.folder, shard, self.shards, replica)
                yield [f"--store={folder}", f"--shard={shard}/{self.shards}"]
