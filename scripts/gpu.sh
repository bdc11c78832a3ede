#!/usr/bin/env bash
# First contact with a GPU, on a bare machine with no network. Each of these builds first, and ends within 9 minutes:
#
#   bash scripts/gpu.sh            first, check, smoke, conformance, train, bench
#   bash scripts/gpu.sh first      within two minutes: a verdict on each family of kernels, and a timing beside cuDNN
#   bash scripts/gpu.sh tune
#   bash scripts/gpu.sh sanitize
#
# Those stages, and bench-wide and bench-sm80, may also be named in any order. It leaves summary.txt and results.tar.gz
# in OUT. PATIENCE multiplies every time limit.
set -uo pipefail
cd "$(dirname "$0")/.."
: "${OUT:=build/gpu-results}" "${WORK:=$PWD/build/gpu}" "${PYTHON:=python3}" "${PATIENCE:=1}"
export PYTHONPATH=$WORK/package${PYTHONPATH:+:$PYTHONPATH} JAX_ATTN_CACHE_DIR=${JAX_ATTN_CACHE_DIR:-$WORK/kernels}
export PYTHONUNBUFFERED=1 OPENBLAS_NUM_THREADS=1 XLA_PYTHON_CLIENT_PREALLOCATE=false PYTHONFAULTHANDLER=1
# Other installed plugins would load too, and pytest-benchmark's warning under xdist would end the run as an error.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
ulimit -c 0
logs=$WORK/results deadline=0 status=0

say() { echo "$@" | tee -a "$OUT/summary.txt"; }

# limited NAME COMMAND...: a process of its own, which has until the deadline. It is first interrupted, so that pytest
# prints its failures, and then aborted, so that Python prints where each thread is stuck.
limited() {
  local name=$1 start=$SECONDS verdict=ok grace=3
  local seconds=$((deadline - grace > SECONDS ? deadline - grace - SECONDS : 1))
  shift
  timeout --signal=ABRT --kill-after=1 $((seconds + grace)) timeout --foreground --signal=INT "$seconds" "$@" \
    >"$logs/$name.log" 2>&1 &
  wait $! 2>/dev/null || { verdict=FAILED; ((SECONDS - start < seconds)) || verdict="OUT OF TIME"; }
  say "$(printf '%-22s %-12s %4d s' "$name" "$verdict" $((SECONDS - start)))"
  [[ $verdict == ok ]]
}

# step NAME SECONDS COMMAND...: it has so many seconds, and whatever the steps before it left over.
step() {
  deadline=$((deadline + $2 * PATIENCE))
  limited "$1" "${@:3}" || { status=1; return 1; }
}

# quote NAME PATTERN [LINES]: the last lines of a log that match.
quote() { grep -aE "$2" "$logs/$1.log" | uniq | tail -n "${3:-8}" | cut -c 1-170 | sed 's/^/    /' | tee -a "$OUT/summary.txt"; }

# A test that hangs, or leaves a sticky fault, ends its worker. pytest-xdist names the test and starts another.
pytest=("$PYTHON" -m pytest -p xdist.plugin -p pytest_timeout -v --tb=short -m "not peers")
pytest+=(--timeout=$((50 * PATIENCE)) --timeout-method=thread)
workers=(-n "$(nproc)" --max-worker-restart=100)
quote_tests() {
  quote "$1" '^\[gw.* (FAILED|ERROR) '
  say "    $(grep -ac '^\[gw.* PASSED ' "$logs/$1.log") passed"
  grep -aq '^\[gw.* \(PASSED\|FAILED\|ERROR\) ' "$logs/$1.log" || quote "$1" . 4 # No test began.
}

# Optimising the CPU kernels would take most of the time, and nothing here times them.
stage_build() {
  step build 55 "$PYTHON" -m pip install -q --no-build-isolation --no-deps --no-index --upgrade \
    --target "$WORK/package" --config-settings=build-dir="$WORK/objects" \
    --config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1 . || { quote build .; return 1; }
  step info 10 "$PYTHON" -m jax_attn info
  quote info '^(jax|nvrtc|driver|cuda devices|cudnn) '
  grep -q '^cuda devices' "$logs/info.log" || { say "JAX finds no GPU."; quote info .; return 1; }
  families=(sm80) # mma.sync first: it is the simpler.
  if grep -q '^cuda devices.*(sm_90)' "$logs/info.log"; then families+=(sm90); fi
}

# Each family passes verification at first use, and then a whole call. They run side by side, since compiling is most
# of it. The better one that passes is timed.
stage_first() {
  local -A checks
  local best=
  deadline=$((deadline + 25 * PATIENCE))
  for family in "${families[@]}"; do
    limited "verdict-$family" "$PYTHON" -m jax_attn check --quick --implementation "cuda_$family" &
    checks[$family]=$!
  done
  for family in "${families[@]}"; do
    if wait "${checks[$family]}"; then best=$family; else status=1; fi
  done
  for family in "${families[@]}"; do quote "verdict-$family" '^  cuda_|Error|rror:' 3; done
  [[ -z $best ]] || bench first-timing 30 --implementation "cuda_$best" --suites forward --head-dims 128 --lengths 4096 \
    --peers "${cudnn[@]}"
}

stage_check() {
  step launcher 15 "${pytest[@]}" -n 1 tests/backends/cuda/device/test_launcher.py
  quote_tests launcher
  for family in "${families[@]}"; do
    step "check-$family" 30 "$PYTHON" -m jax_attn check --implementation "cuda_$family" || quote "check-$family" .
  done
}

# A few tests that between them reach every kernel and option, so that they have run even if the rest runs out of time.
smoke=(tests/backends/conformance/test_{random_options.py::test_random_combination,edges.py::test_band_and_lengths})
smoke+=(tests/backends/conformance/test_{derivatives.py::test_forward_mode,paged.py::test_prefill_and_decode_in_one_call})
smoke+=(tests/backends/conformance/test_sparse.py::test_{every_option,latent_keys_of_deepseeks_width})
smoke+=(tests/backends/conformance/test_sparse.py::test_reproducible_gradients_have_the_same_bits)
smoke+=(tests/backends/cuda/device/test_programs.py::test_graphs_are_replayed_with_new_inputs)

stage_smoke() {
  for family in "${families[@]}"; do
    step "smoke-$family" 25 "${pytest[@]}" "${workers[@]}" --backend "cuda_$family-hardware" "${smoke[@]}"
    quote_tests "smoke-$family"
  done
  step verification 30 "${pytest[@]}" "${workers[@]}" tests/backends/cuda/device/test_verification.py
  quote_tests verification
}

stage_conformance() {
  for family in "${families[@]}"; do
    step "conformance-$family" 60 "${pytest[@]}" "${workers[@]}" --backend "cuda_$family-hardware" \
      tests/backends/cuda/device tests/backends/conformance
    quote_tests "conformance-$family"
  done
}

stage_train() {
  for family in "${families[@]}"; do
    step "train-$family" 25 "$PYTHON" examples/train_sharded.py --implementation "cuda_$family" --compare
    quote "train-$family" . 4
  done
}

# bench NAME SECONDS FLAGS...: its report is saved after every case, so that running out of time loses one.
bench() {
  local name=$1 seconds=$2
  shift 2
  step "$name" "$seconds" "$PYTHON" -m jax_attn bench --brief --json "$logs/$name.json" "$@" || quote "$name" . 3
  quote "$name" '\|' 40
}

# JAX finds no plan in some releases of cuDNN, so PyTorch's way to it is timed too where there is one.
cudnn=(jax.nn-cudnn $("$PYTHON" -c "import importlib.util as u; u.find_spec('torch') and print('torch-cudnn')"))

stage_bench() {
  for family in "${families[@]}"; do
    bench "bench-$family" 45 --implementation "cuda_$family" --suites forward backward --head-dims 128 --lengths 4096 \
      --peers "${cudnn[@]}"
  done
}

stage_bench-wide() {
  bench bench-wide 440 --suites forward backward decode head-dims masks models --head-dims 64 128 \
    --lengths 1024 4096 16384 --peers "${cudnn[@]}"
}

stage_bench-sm80() {
  bench bench-flash 440 --implementation cuda_sm80 --suites forward backward --head-dims 64 128 \
    --lengths 1024 4096 16384 --peers torch-flash
}

stage_tune() {
  step tune 440 "$PYTHON" -m jax_attn tune --defaults 128/128 64/64 192/128 256/256
  quote tune 'WRONG|FAILED|rror|winner|^TABLE|^    \(|^}' 40
}

stage_sanitize() {
  # An access beyond a buffer must leave its allocation. JAX's own pool, and the 2 MiB granules of the allocator
  # `platform`, would hide it; so first an overrun is planted, and must be seen.
  local -x XLA_PYTHON_CLIENT_ALLOCATOR=${XLA_PYTHON_CLIENT_ALLOCATOR:-cuda_async}
  # With child processes tracked and XLA's autotuner on, the sanitizer ends after a few tests, and says nothing.
  local -x XLA_FLAGS="${XLA_FLAGS:-} --xla_gpu_autotune_level=0"
  local sanitizer=(compute-sanitizer --target-processes application-only --kernel-name kns=jax_attn)
  sanitizer+=(--report-api-errors no --error-exitcode 1)
  local -A options=([memcheck]="--padding 1024" [synccheck]="" [racecheck]="")
  step overrun-is-seen 40 bash -c '"$@" 2>&1 | tee /dev/stderr | grep -c "Invalid __global__ write"' - \
    "${sanitizer[@]}" ${options[memcheck]} "$PYTHON" tests/support/cuda/overrun.py ||
    say "    So memcheck proves nothing below. Try another XLA_PYTHON_CLIENT_ALLOCATOR."
  # One lane arrives at an mbarrier for its warp, after __syncwarp. racecheck does not see that this orders the other
  # lanes' accesses too, so it gets a copy of the kernels in which every lane arrives.
  rm -rf "$WORK/all-lanes"
  cp -r "$WORK/package" "$WORK/all-lanes"
  sed -i 's/"r"(warps)/"r"(32 * warps)/; s/if (elect_one()) \(asm volatile("mbarrier.arrive\)/\1/' \
    "$WORK/all-lanes/jax_attn/_backends/cuda/kernels/ptx/barrier.cuh"
  local -A runs packages=([racecheck]=$WORK/all-lanes:)
  deadline=$((deadline + 390 * PATIENCE))
  for tool in "${!options[@]}"; do
    for family in "${families[@]}"; do
      PYTHONPATH=${packages[$tool]:-}$PYTHONPATH limited "$tool-$family" "${sanitizer[@]}" --tool "$tool" \
        ${options[$tool]} "${pytest[@]}" --backend "cuda_$family-hardware" -m "not sweep" \
        tests/backends/conformance/test_{long_inputs.py,sparse.py::test_every_option} &
      runs[$tool-$family]=$!
    done
  done
  for name in "${!runs[@]}"; do wait "${runs[$name]}" || status=1; done
  for name in "${!runs[@]}"; do
    say "$name: $(grep -ac ' PASSED ' "$logs/$name.log") passed"
    quote "$name" ' (FAILED|ERROR) |^=========.* (Invalid|Error|Race|Barrier|SUMMARY)' 4
  done
}

(($#)) || set -- first check smoke conformance train bench
for stage in "$@"; do
  if ! declare -F "stage_$stage" >/dev/null; then
    echo "There is no stage $stage. The stages are: $(compgen -A function stage_ | sed 's/^stage_//' | xargs)" >&2
    exit 2
  fi
done
rm -rf "$logs" "$OUT/summary.txt"
mkdir -p "$logs" "$OUT"
archive() { tar -czf "$OUT/results.tar.gz" -C "$WORK" results; }
trap archive EXIT

stage_build || exit 1
for stage in "$@"; do
  [[ $stage == build ]] || "stage_$stage"
  archive
done
say "$( ((status)) && echo FAILED || echo Passed) after $SECONDS s. The logs are in results.tar.gz."
exit $status
