#!/usr/bin/env bash
# Run what needs an NVIDIA GPU, from a plain checkout and with no network.
#
#   run_on_gpu.sh [--rehearse] [-o FOLDER] [STEP...]
#
# Each step is stopped after eight minutes, and one failure does not stop the rest. FOLDER, by
# default gpu-results, gets each step's log and its figures as JSON. --rehearse only checks this
# script and the benchmarks, on the stub. PYTHON names an interpreter with fdhw's dependencies, onnx,
# pytest and hypothesis. torch, CuPy, Polygraphy and TensorRT are used where they are installed.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
all="build test-cuda test-tensorrt test-poros captures transfers tensorrt poros-float16 poros-float32"
python=("${PYTHON:-python3}") folder=gpu-results steps=() on_device=() selection=()

while (($#)); do
    case $1 in
    --rehearse)
        export FDHW_BENCH_REHEARSAL=1
        on_device=("${python[@]}" -m fdhw.testing cuda --) selection=(--collect-only) ;;
    -o) folder=${2:?-o needs a folder}; shift ;;
    *)  [[ " $all " == *" $1 "* ]] || { echo "'$1' is not a step: choose from $all" >&2; exit 2; }
        steps+=("$1") ;;
    esac
    shift
done
((${#steps[@]})) || read -ra steps <<<"$all"
mkdir -p -- "$folder" && folder=$(cd -- "$folder" && pwd) && cd "$root" || exit
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
[[ -e fdhw/_native/cudart.py || ${steps[0]} == build ]] || steps=(build "${steps[@]}")

run() { timeout --kill-after=10 470 "${on_device[@]}" "${python[@]}" "$@"; }

run_step() {
    case $1 in
    build) "${python[@]}" drivers/build.py ;;
    test-*) run -m pytest -p no:fdhw -p fdhw.testing.plugin -m gpu -q -rfEs "${selection[@]}" \
        --junitxml="$folder/$1.xml" "tests/${1#test-}" ;;
    captures) run benchmarks/capture_answers.py ;;
    transfers) run benchmarks/cuda_transfers.py ;;
    tensorrt) run benchmarks/tensorrt_latency.py ;;
    poros-*) run benchmarks/poros_gpu.py "${1#poros-}" ${FDHW_BENCH_REHEARSAL:+--no-compile} ;;
    esac
}

failed=() has_gpu=
for step in "${steps[@]}"; do
    # With no GPU every test would skip, which must not look like a pass.
    if [[ $step != build && ! $has_gpu ]]; then
        run -c '
import sys, fdhw
try:
    fdhw.cuda.Device().close()
except fdhw.Error as error:
    sys.exit(str(error))' || exit 1
        has_gpu=yes
    fi
    printf '\n== %s\n' "$step"
    FDHW_BENCH_JSON=$folder/$step.json run_step "$step" 2>&1 | tee "$folder/$step.log" || failed+=("$step")
done

if ((${#failed[@]})); then
    printf '\nFailed, or missed a target: %s\n' "${failed[*]}"
    exit 1
fi
