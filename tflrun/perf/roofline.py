"""The least time that a plan's work could take on its device."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from tflrun.compiler.layout import INPUTS, OUTPUTS
from tflrun.compiler.lower import Step
from tflrun.compiler.plan import Plan
from tflrun.kernels.codegen.entry import header
from tflrun.kernels.expr import source
from tflrun.kernels.gemm.blockwise.product import BlockwiseProduct
from tflrun.kernels.gemm.convolution import Convolution, Filtered
from tflrun.kernels.gemm.stationary.expansion import ExpandedDepthwise
from tflrun.opencl import driver
from tflrun.opencl.device import Device
from tflrun.perf.timing import median_latency

_STEPS = 4096


@dataclass(frozen=True)
class Ceilings:
    """Measured peak rates, each per microsecond. A product is one multiplication and one addition."""

    bytes: float
    float_products: float
    byte_products: float

    def arithmetic(self, step: Step) -> float:
        """Microseconds for the products of one sample."""
        total = 0.0
        nodes = set(step.value.nodes())
        fused = [x for node in nodes if isinstance(node, ExpandedDepthwise) for x in (node.expansion, node.depthwise)]
        for node in (*nodes, *fused):
            if isinstance(node, Filtered):
                products = node.size * (node.depth if isinstance(node, Convolution) else node.window.taps)
                total += products / (self.byte_products if node.integer else self.float_products)
            elif isinstance(node, BlockwiseProduct):
                total += node.size * node.depth / self.byte_products
        return total

    def step(self, step: Step, batch: int) -> float:
        """Microseconds for a step, if it were bound by memory or by arithmetic alone."""
        touched = {
            view.storage: min(view.size * view.dtype.itemsize, view.storage.nbytes)
            for view in (*step.value.views, step.output)
        }
        moved = sum(size * (batch if storage.data is None else 1) for storage, size in touched.items())
        return max(moved / self.bytes, batch * self.arithmetic(step))


def measure(device: Device) -> Ceilings:
    caps, size = device.caps, min(1 << 28, device.caps.max_allocation // 4)
    lanes, run = (caps.vector_width, 4096) if caps.cpu else (1, 1)
    defines = f"#define RUN {run}\n#define STEPS {_STEPS}\n#define FLOATS float{lanes if lanes > 1 else ''}\n"
    with driver.driver_errors("measuring its peak rates"):
        program, queue = device.build(header(caps) + defines + source("probes/ceilings")), device.queue(profiling=True)
        buffers = [device.upload(np.ones(size, np.uint8)), device.buffer(size)]

        def microseconds(name: str, items: int) -> float:
            launch = driver.launcher(
                queue, driver.kernel(program, name, buffers), items // caps.group_size, caps.group_size
            )
            events = [launch() for _ in range(7)]
            queue.finish()
            return median(driver.microseconds(event, event) for event in events)

        items = caps.compute_units * caps.group_size * 32
        operations = items * _STEPS * 8
        floats = operations * lanes / microseconds("floats", items)
        packed = operations * (16 * 8 if caps.mma else 4) / microseconds("bytes", items)
        return Ceilings(2 * size / microseconds("copy", size // 16 // run), floats, max(floats, packed))


@dataclass(frozen=True)
class Floor:
    """Microseconds that no implementation avoids. Memory and arithmetic can overlap, so only the larger counts."""

    transfers: float
    launch: float
    memory: float  # for reading weights and inputs and writing outputs, once each
    arithmetic: float

    @property
    def total(self) -> float:
        return self.transfers + self.launch + max(self.memory, self.arithmetic)


def floor(plan: Plan, device: Device, ceilings: Ceilings) -> Floor:
    queue, size = device.queue(), 16 << 20
    with driver.driver_errors("measuring its transfers"):
        buffer, host = device.buffer(size), device.pinned(queue, size)
        nothing = driver.launcher(queue, driver.kernel(device.build("kernel void nothing() {}"), "nothing", []), 1, 1)
        launch = median_latency(lambda _: nothing().wait(), [()], 200)
        rate = size / median_latency(lambda _: driver.copy(queue, buffer, host), [()], 10)
    host_io = plan.layout.sizes[INPUTS] + plan.layout.sizes[OUTPUTS]
    weights = sum(storage.nbytes for storage in plan.constants)
    arithmetic = plan.target.batch * sum(map(ceilings.arithmetic, plan.steps))
    return Floor(host_io / rate, launch, (host_io + weights) / ceilings.bytes, arithmetic)
