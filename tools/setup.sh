#!/usr/bin/env bash
# Installs what development needs: a virtual environment in .venv, and PoCL if no OpenCL device works.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/pip ] || python3 -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check --editable '.[dev]'

if [ ! -d .venv/pocl ] && ! .venv/bin/python -c 'import tflrun.opencl.discovery as d; d.find("auto")' 2>/dev/null; then
    if command -v apt-get >/dev/null; then
        sudo=$([ "$(id -u)" = 0 ] || echo sudo)
        $sudo apt-get update -qq
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq pocl-opencl-icd
    elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
        "$conda" create -y -p "$PWD/.venv/pocl" -c conda-forge pocl-cpu
    else
        echo "Install an OpenCL driver, such as your distribution's PoCL package, and run this again." >&2
        exit 1
    fi
fi
