"""A job that takes no time, so that only the cost of serving it is left. The systems take turns."""

from statistics import median

from benchmarks.report import spread
from benchmarks.serving.generator import on_time, throughput
from benchmarks.serving.systems import System
from benchmarks.traffic.live import workload
from mutoscope.cli.output import print_table

CALLERS = (4, 8, 16, 32, 64)
TURN_S, ROUNDS = 2.0, 7


async def highest(system: System) -> tuple[float, int]:
    """Jobs a second, and the number of callers that got them."""
    await throughput(system, 8, TURN_S)
    return max([(await throughput(system, callers, TURN_S), callers) for callers in CALLERS])


async def compare(systems: dict[str, System]) -> None:
    """The last system is the peer. Latency is taken at half of the lowest throughput."""
    callers = {name: (await highest(system))[1] for name, system in systems.items()}
    speeds, medians, works = ({name: [] for name in systems} for _ in range(3))
    for _ in range(ROUNDS):
        for name, system in systems.items():
            speeds[name].append(await throughput(system, callers[name], TURN_S))
    per_s = min(map(median, speeds.values())) / 2
    for seed in range(ROUNDS):
        arrivals = workload({"": per_s}, 1, 1, jobs=int(per_s * TURN_S), seed=seed)
        for name, system in systems.items():
            fates = await on_time(system, arrivals)
            medians[name].append(1000 * median(fate.latency_s for fate in fates))
            works[name].append(1000 * median(fate.work_s for fate in fates))

    def against_peer(values: dict[str, list[float]], name: str) -> str:
        *_, peer = values.values()
        return spread([a / b for a, b in zip(values[name], peer, strict=True)], ".2f")

    print(f"\nAn empty job: {ROUNDS} rounds. Latency is at {per_s:.0f} jobs a second.")
    print_table(
        ["", "callers", "jobs a second", "x peer", "median ms", "x peer", "ms of that in the job"],
        [
            [
                name,
                callers[name],
                spread(speeds[name], ",.0f"),
                against_peer(speeds, name),
                spread(medians[name], ".1f"),
                against_peer(medians, name),
                f"{median(works[name]):.1f}",
            ]
            for name in systems
        ],
    )
