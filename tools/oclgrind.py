"""Run cases under Oclgrind, with the portable kernels for a GPU and for a CPU and with the simple ones.

    python -m tools.oclgrind [PART OF A NAME]...

It reports accesses out of bounds and races. Without arguments it runs the cases that reach every kernel and operator.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from cases import CASES
from cases.base import selection
from support import CPU, assert_matches, ours, portable_gpu
from tflrun import device as driver

SECONDS = 600


def simulate(name):
    device, case = driver.find("oclgrind"), CASES[name]
    cpu = device.assuming(replace(CPU, one_launch=False, local_bytes=device.caps.local_bytes, exact_division=False))
    for variant, kernels in ((portable_gpu(device), None), (cpu, None), (portable_gpu(device), "simple")):
        assert_matches(ours(case.content, case.feed, variant, kernels=kernels), case.expected)


def complaints(name):
    command = [
        "oclgrind",
        "--data-races",
        "--max-errors",
        "3",
        sys.executable,
        "-m",
        "tools.oclgrind",
        "--inside",
        name,
    ]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return f"no result within {SECONDS} s"
    return "\n".join(line for line in done.stderr.splitlines() if line.strip() and not line.startswith("INFO"))[-1500:]


def main(parts):
    names = [name for name in CASES if any(part in name for part in parts)] if parts else selection()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failed = 0
        for name, text in zip(names, pool.map(complaints, names)):
            print(f"{name}: {text or 'clean'}", flush=True)
            failed += bool(text)
    print(f"{len(names) - failed} of {len(names)} cases are clean")
    sys.exit(bool(failed))


if __name__ == "__main__":
    simulate(sys.argv[2]) if sys.argv[1:2] == ["--inside"] else main(sys.argv[1:])
