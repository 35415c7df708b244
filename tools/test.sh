#!/usr/bin/env bash
# Sets everything up and runs the tests. Arguments go to pytest, such as `--device gpu --everything`.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh
[ ! -d .venv/pocl ] || export OCL_ICD_VENDORS="$PWD/.venv/pocl/etc/OpenCL/vendors"
.venv/bin/python -m compileall -q tflrun  # many tests start a process
exec .venv/bin/pytest -q -n auto --dist worksteal "$@"
