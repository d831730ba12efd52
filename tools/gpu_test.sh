#!/usr/bin/env bash
# Runs the Python tests on a real card, and then those of the kernels under compute-sanitizer. It needs only
# build/ferrule and build/ferrule_stress.
#
#   gpu_test.sh PYTHON [PYTEST OPTION...]
set -euo pipefail
cd "$(dirname "$0")/.."
pytest=("$1" -m pytest -q --device cuda)
if "$1" -c 'import xdist' 2>/dev/null; then pytest+=(-n "$(($(nproc) / 2))"); fi
shift

"${pytest[@]}" "$@"

PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
if ! command -v compute-sanitizer >/dev/null; then
  echo "compute-sanitizer is not installed, so the kernels have not been run under it" >&2
  exit 0
fi
FERRULE_TEST_WRAPPER="compute-sanitizer --error-exitcode 99 --require-cuda-init no --log-file /dev/stderr" "${pytest[@]}" -m 'kernels and not slow' "$@"
