#!/bin/sh
# Run every test and benchmark that needs an NVIDIA GPU. One failure does not stop the rest.
# PYTHON names an interpreter with fdhw's dev group; CuPy is used where it is installed.
set -u
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-.venv/bin/python}

# With no GPU every test would skip, which must not look like a pass.
"$python" -c '
import sys, fdhw
try:
    with fdhw.cuda.Device() as device:
        print(device.name, device.library.path)
except fdhw.Error as error:
    sys.exit(str(error))
' || exit

failed=""
run() {
    printf '\n== %s\n' "$*"
    "$python" "$@" || failed="$failed
  $*"
}

run -m pytest -m gpu -q -rfEs
run benchmarks/cuda_transfers.py
run benchmarks/tensorrt_latency.py
run benchmarks/poros_gpu.py float16

if [ -n "$failed" ]; then
    printf '\nFailed, or missed a target:%s\n' "$failed"
    exit 1
fi
