"""python -m chaos [NAME...]"""

import argparse
import sys
import time
import traceback
from contextlib import aclosing

import uvloop

from chaos import (
    callers,
    disk,
    epoch,
    kills,
    ledger,
    limits,
    overload,
    partition,
    poison,
    power,
    restarts,
    scale,
    soak,
    spot,
    store,
    store_limits,
)
from chaos.promise import Promise, Trial
from chaos.replicas import seeds

TRIALS: dict[str, Trial] = {
    "kills": kills.trial,
    "restarts": restarts.trial,
    "spot": spot.trial,
    "overload": overload.trial,
    "ledger": ledger.trial,
    "poison": poison.trial,
    "partition": partition.trial,
    "callers": callers.trial,
    "store": store.trial,
    "power": power.trial,
    "replicas": seeds.trial,
    "disk": disk.trial,
    "epoch": epoch.trial,
    "limits": limits.trial,
    "store-limits": store_limits.trial,
    "scale": scale.trial,
    "soak": soak.trial,
}


async def run(name: str) -> bool:
    """Whether the trial ran to its end, made a promise, and kept each one."""
    promises: list[Promise] = []
    started_s = time.monotonic()
    print(f"{name}: {TRIALS[name].__doc__}", flush=True)
    try:
        async with aclosing(TRIALS[name]()) as trial:
            async for promise in trial:
                promises.append(promise)
                print(f"  {promise}", flush=True)
    except Exception:
        traceback.print_exc()
        return False
    print(f"  ({time.monotonic() - started_s:.0f} s)", flush=True)
    return bool(promises) and all(promise.holds for promise in promises)


def main() -> None:
    parser = argparse.ArgumentParser("python -m chaos", description="Tries promises under faults.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Of: {', '.join(TRIALS)}.")
    names = parser.parse_args().names or [name for name in TRIALS if name != "soak"]
    if unknown := [name for name in names if name not in TRIALS]:
        parser.error(f"There is no trial {unknown[0]!r}. Choose from: {', '.join(TRIALS)}.")
    if failed := [name for name in names if not uvloop.run(run(name))]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
