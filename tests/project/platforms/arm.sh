#!/usr/bin/env bash
# Cross-compiles the package for 64-bit Arm, and runs the CPU kernels' tests there under QEMU, on a processor with the
# bfloat16 instructions and on one without. Arguments replace the usual tests, and $WORK is kept for the next run.
#
# It needs uv with the Python version of Debian's python3, and Debian's qemu-user, g++-aarch64-linux-gnu and mmdebstrap.
set -euo pipefail
cd "$(dirname "$0")/../../.."
work=$(realpath -m "${WORK:-build/arm}")
root=$work/root site=$work/site

if [[ ! -d $root ]]; then
  mkdir -p "$work"
  mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6 \
    "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$root"
fi
version=$(readlink "$root/usr/bin/python3" | tr -d a-z)
uv pip install -q --target "$site" --python "$version" --python-platform aarch64-manylinux_2_28 \
  -r pyproject.toml jax==0.10.2 pytest

# The extension is named for the Python that builds it.
CXX=aarch64-linux-gnu-g++ uv pip install -q --target "$site" --python "$version" --no-deps --reinstall . \
  -C cmake.define.CMAKE_SYSTEM_NAME=Linux -C cmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64
mv "$site"/jax_attn/_native.*.so "$site/jax_attn/_native.so"

on() {
  local processor=$1
  shift
  PYTHONPATH=$site qemu-aarch64 -L "$root" -cpu "$processor" "$root/usr/bin/python3" -P "$@"
}
builds_on() { on "$1" -m jax_attn info | grep -x "cpu kernels *$2"; }
modern=max,sve=off,pauth=off # QEMU is slow at those two, and the kernels use neither.
builds_on neoverse-n1 "neon, portable"
builds_on $modern "neon_bf16, neon, portable"

if [[ $# == 0 ]]; then
  set -- tests/backends/cpu/test_{variants,decoding,tiny,documents,programs,packed}.py -m "not slow" -k "not million and not threads"
fi
on $modern -m pytest -q -p no:cacheprovider "$@"
