#!/usr/bin/env bash
# Builds, checks, times and tunes the CUDA kernels on a machine with a GPU. It needs no network.
#
#   bash scripts/gpu.sh build check conformance sanitize bench bench-sm80 tune
#
# Each stage stops after STAGE_SECONDS, and writes its log and results to OUT. A stage that fails does not stop the next.
set -uo pipefail
cd "$(dirname "$0")/.."
export OUT=${OUT:-build/gpu-results}
export PYTHONPATH=$PWD/build/gpu JAX_ATTN_CACHE_DIR=$PWD/build/gpu-kernels XLA_PYTHON_CLIENT_PREALLOCATE=false

stage_build() {
  python3 -m pip install -q --no-build-isolation --no-deps --no-index --upgrade --target build/gpu \
    --config-settings=build-dir=build/gpu-objects .
  python3 -m jax_attn info
}

need_gpu() { python3 -c "import jax; jax.devices('cuda')"; }

stage_check() {
  need_gpu
  python3 -m pytest -q tests/cuda_runtime/test_hardware.py
  python3 -m jax_attn check
}

stage_conformance() {
  need_gpu
  python3 -m pytest -q --tb=short -n 12 -m "not peers" -k hardware tests/conformance
}

stage_sanitize() {
  need_gpu
  # With JAX's pool of memory, an access beyond a buffer would still lie inside an allocation.
  export XLA_PYTHON_CLIENT_ALLOCATOR=platform
  local tool jobs=() status=0
  for tool in memcheck racecheck synccheck; do
    compute-sanitizer --tool "$tool" --kernel-name kns=jax_attn --report-api-errors no --error-exitcode 1 \
      python3 -m pytest -q --tb=line -k hardware tests/conformance/test_long_inputs.py >"$OUT/$tool.log" 2>&1 &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  tail -n 8 "$OUT"/{memcheck,racecheck,synccheck}.log
  return $status
}

bench() {
  need_gpu
  python3 -m jax_attn bench --brief --lengths 1024 2048 4096 8192 16384 --head-dims 64 128 "$@"
}

stage_bench() { bench --suites forward backward decode head-dims --peers jax.nn-cudnn --json "$OUT/bench.json"; }

stage_bench-sm80() {
  bench --suites forward backward --implementation cuda_sm80 --peers torch-flash --json "$OUT/bench-sm80.json"
}

stage_tune() {
  need_gpu
  python3 scripts/tune_sm90.py
}

for stage in "${@:-none}"; do
  if ! declare -F "stage_$stage" >/dev/null; then
    echo "Name one or more stages: $(compgen -A function stage_ | sed 's/^stage_//' | xargs)" >&2
    exit 2
  fi
done
mkdir -p "$OUT"
status=0
for stage in "$@"; do
  echo "== $stage"
  timeout "${STAGE_SECONDS:-480}" bash -ec "$(declare -f); stage_$stage" 2>&1 | tee "$OUT/$stage.log" || status=1
done
exit $status
