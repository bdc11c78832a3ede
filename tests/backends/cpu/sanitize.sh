#!/usr/bin/env bash
# Runs the CPU kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer, with GCC on Linux.
# It replaces the jax_attn in the environment whose folder it is given.
set -euo pipefail
python=$(realpath "$1")/bin/python
cd "$(dirname "$0")/../../.."
"$python" -m pip install -q --no-deps --force-reinstall --config-settings=cmake.define.JAX_ATTN_SANITIZE=ON .

# Python is not built with the sanitizer, so its runtime is preloaded; and libstdc++ too, or it cannot follow a throw.
export LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0
"$python" -m pytest -q -n 2 --capture=sys -m "" tests/backends/cpu -k "not leak"
"$python" -m pytest -q -n 2 --capture=sys -m "" --backend cpu tests/backends/conformance/test_paged.py
