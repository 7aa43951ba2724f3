"""The routing table beside the optimum of a linear program, and the time that it takes."""

import csv
import time
from pathlib import Path

import numpy as np
from scipy.optimize import linprog

from benchmarks.report import spread
from mutoscope.protocol.internal import Demand, Load, Supply
from mutoscope.traffic.aggregation import Aggregation
from mutoscope.traffic.balance import balance
from mutoscope.traffic.config import Config

FLEETS = 100


def invented_round_trips(count: int, seed: int = 0) -> Config:
    """Regions at random on a globe whose far side is 300 ms away."""
    points = np.random.default_rng(seed).normal(size=(count, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    ms = 300 / np.pi * np.arccos((points @ points.T).clip(-1, 1))
    trips = {f"r{i}": {f"r{j}": float(ms[i, j]) for j in range(count)} for i in range(count)}
    return Config(round_trip_ms=trips)


def random_fleet(config: Config, load: float, seed: int) -> tuple[dict, dict]:
    """Demand and capacity. Regions have 10 to 100 workers, and loads that differ threefold."""
    rng, regions = np.random.default_rng(seed), list(config.round_trip_ms)
    capacity = rng.integers(10, 101, len(regions)).astype(float)
    demand = capacity * rng.uniform(0.5, 1.5, len(regions))
    demand *= load * capacity.sum() / demand.sum()
    return tuple(dict(zip(regions, each.tolist(), strict=True)) for each in (demand, capacity))


def added_ms(config: Config, demand: dict, capacity: dict) -> tuple[float, float]:
    """Ours and the least, for a job. The solver may fill a region as far as ours does."""
    flows, count = balance(demand, capacity, config), len(demand)
    ours = np.array([[flows[home].get(region, 0) for region in demand] for home in demand])
    ms = np.array([[config.distance_ms(home, region) for region in demand] for home in demand])
    room = np.maximum(config.threshold * np.array(list(capacity.values())), ours.sum(0)) + 1e-6
    each, every = np.eye(count), np.ones(count)
    best = linprog(
        ms.ravel(), np.kron(every, each), room, np.kron(each, every), list(demand.values())
    )
    assert best.success
    return (ours * ms).sum() / ours.sum(), best.fun / ours.sum()


def run(path: Path | None) -> None:
    config = invented_round_trips(19)
    if path:
        trips: dict[str, dict[str, float]] = {}
        for row in csv.DictReader(path.read_text().splitlines()):
            trips.setdefault(row["src"], {})[row["dst"]] = float(row["avg_ms"])
        config = Config(round_trip_ms=trips)
    print(f"{len(config.round_trip_ms)} regions, {path.name if path else 'invented'}.")
    for load in (0.7, 0.8, 0.85, 0.89):
        pairs = np.array([added_ms(config, *random_fleet(config, load, n)) for n in range(FLEETS)])
        (ours, best), over = pairs.mean(0), 100 * (pairs[:, 0] / pairs[:, 1] - 1)
        print(
            f"{load:.0%} load: adds {ours:.2f} ms, the optimum {best:.2f} ms: "
            f"{ours / best - 1:.1%} more. By fleet {spread(list(over), '.1f')}%, at worst "
            f"{over.max():.1f}%."
        )
    config, took_ms = invented_round_trips(100), []
    for seed in range(20):
        aggregation, (demand, capacity) = Aggregation(config), random_fleet(config, 0.85, seed)
        start_s = time.perf_counter()
        for region, jobs in demand.items():
            supply = {"m": Supply(int(capacity[region]), 0, 1, 2)}
            aggregation.hear(Load(region, region, {"m": Demand(jobs, {})}, supply, 1), 0)
        aggregation.table(0)
        took_ms.append(1000 * (time.perf_counter() - start_s))
    print(f"A table of 100 regions: {spread(took_ms, '.0f')} ms, at worst {max(took_ms):.0f} ms.")
