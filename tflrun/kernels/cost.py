"""A rough model of time, by which tilings and fusions are chosen without measuring."""

import numpy as np
from numpy.typing import ArrayLike

from tflrun.kernels.target import Target
from tflrun.kernels.values import Value

STEP_US = 1.6  # from the last store of one step to the first load of the next
GPU_CYCLES_PER_US = 1750
CPU_CYCLES_PER_US = 3000
TRIP_CYCLES = 450  # a load that goes to the GPU's L2 cache
TILE_CYCLES = 1200  # drawing a tile and announcing its end


def gpu_time(target: Target, tiles: ArrayLike, busy: ArrayLike, waiting: ArrayLike) -> np.ndarray:
    """Microseconds for `tiles` that each keep a compute unit `busy` for some cycles and are `waiting` for more."""
    total, units = np.asarray(tiles) * target.batch, target.caps.compute_units
    waves = np.ceil(total / target.slots)
    sharing = np.ceil(total / units)
    cycles = sharing * np.asarray(busy) + waves * np.asarray(waiting) + (waves - 1) * TILE_CYCLES
    return STEP_US + cycles / GPU_CYCLES_PER_US


def cpu_time(target: Target, tiles: int, cycles: float) -> float:
    """Microseconds for `tiles` of `cycles` each."""
    rounds = max(tiles * target.batch / target.caps.compute_units, 1)
    return STEP_US + (rounds + 0.5) * (cycles + 600) / CPU_CYCLES_PER_US


def cpu_cycles(value: Value, width: int) -> float:
    """For one vector: most of the work on its lanes happens side by side."""
    return value.work(width) / max(width / 3, 1.5)
