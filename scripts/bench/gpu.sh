#!/bin/sh
# The GPU's benchmark and then its tests, with no network: `sh scripts/bench/gpu.sh [WHEELS]`.
# PYTHON names an interpreter that has GPL's dependencies, or lacks only those in the folder WHEELS.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
export HF_HUB_OFFLINE=1

"$python" -c 'import lerobot_policy_gpl' 2>/dev/null ||
    "$python" -m pip install --quiet --no-index --no-build-isolation --find-links "${1:-.}" . pytest-xdist

"$python" scripts/bench/gpu.py
OMP_NUM_THREADS=1 "$python" -m pytest -q -n 8 -m 'compiled or cuda' \
    tests/integration/test_compiled.py tests/adapters/backbones/test_decoder_layer.py tests/integration/test_fitting.py tests/core/nn/test_runner.py
