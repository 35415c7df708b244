"""A rough cost model, by which tilings and fusions are chosen without measuring."""

import numpy as np
from numpy.typing import ArrayLike

from tflrun.kernels.expr import Value
from tflrun.kernels.target import Capabilities, Target

STEP_US = 0.8  # drawing a tile, waiting for its inputs and announcing its end
LONG_STEP_US = 30  # a longer step gets a launch of its own, with the occupancy that suits it
GPU_CYCLES_PER_US = 1750
GPU_BYTES_PER_US = 2.5e6
CPU_CYCLES_PER_US = 3000
TRIP_CYCLES = 600  # a load that goes to the GPU's L2 cache
_TILE_CYCLES = 900  # running through any body's code once


def gpu_time(target: Target, tiles: ArrayLike, busy: ArrayLike, waiting: ArrayLike) -> np.ndarray:
    """Microseconds for `tiles` that each keep a compute unit `busy` for some cycles and are `waiting` for more.

    The busy cycles of the tiles on a compute unit add up, while the latencies of co-resident tiles overlap.
    """
    total = np.asarray(tiles) * target.batch
    per_unit, waves = np.ceil(total / target.caps.compute_units), np.ceil(total / target.slots)
    return (
        waves * STEP_US
        + (per_unit * (np.asarray(busy) + _TILE_CYCLES) + waves * np.asarray(waiting)) / GPU_CYCLES_PER_US
    )


def may_run(caps: Capabilities, exclusive: ArrayLike, microseconds: ArrayLike) -> np.ndarray:
    """Whether a step may take a compute unit to itself, or share one, as it wants to.

    A short step goes into a persistent kernel, and all the steps of that have the same occupancy.
    """
    return (np.asarray(microseconds) > LONG_STEP_US) | (np.asarray(exclusive, bool) == (caps.groups_per_unit == 1))


def streaming_time(target: Target, tiles: int, work: float) -> float:
    """Microseconds for small tiles of `work` instructions. Many get a launch of their own, with no cost per tile."""
    per_unit = tiles * target.batch / target.caps.compute_units
    if per_unit > 8:
        return 4 * STEP_US + per_unit * 3 * work / GPU_CYCLES_PER_US
    return float(gpu_time(target, tiles, 3 * work, TRIP_CYCLES))


def issue_time(caps: Capabilities, tiles: int, work: float, waiting: float = TRIP_CYCLES) -> float:
    """Microseconds for the `tiles` of all samples, if each work-item issues `work` instructions with no barrier."""
    per_unit = -(-tiles // caps.compute_units)
    issuing = per_unit * 3 * work + waiting
    resident = caps.groups_per_unit if issuing < LONG_STEP_US * GPU_CYCLES_PER_US else 2
    return 2 * STEP_US + max(issuing, -(-per_unit // resident) * (4 * work + waiting)) / GPU_CYCLES_PER_US


def cpu_time(target: Target, tiles: int, cycles: float) -> float:
    """Microseconds for `tiles` of `cycles` each."""
    rounds = max(tiles * target.batch / target.caps.compute_units, 1)
    return 2 * STEP_US + (rounds + 0.5) * (cycles + 600) / CPU_CYCLES_PER_US


def cpu_cycles(value: Value, width: int) -> float:
    """Cycles for one vector, most of whose work runs in parallel over its lanes."""
    return value.work(width) / max(width / 3, 1.5)
