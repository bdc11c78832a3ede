#!/usr/bin/env bash
# Builds with Clang and libc++, which come with Zig. For Linux that gives a manylinux wheel, in dist/, which is repaired,
# installed where there is no compiler, and tested. For a Mac the extension is only compiled and linked. It needs uv.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
uv venv -q tools
uv pip install -q -p tools ziglang auditwheel patchelf cibuildwheel

build_for() {
  local target=$1
  shift
  # Zig's linker makes no bundles, and writes no lists of dependencies.
  echo '#!/bin/bash' >"$target-c++"
  echo "exec '$PWD/tools/bin/python' -m ziglang c++ -target $target" '"${@/#-bundle/-shared}"' >>"$target-c++"
  chmod +x "$target-c++"
  CXX=$PWD/$target-c++ uv build --wheel --python tools --out-dir "$target" "$root" \
    -C cmake.define.CMAKE_LINK_DEPENDS_USE_LINKER=OFF "$@"
}

linux=$(uname -m)-linux-gnu.2.28
build_for "$linux"
PATH=$PWD/tools/bin:$PATH auditwheel repair --plat "manylinux_2_28_$(uname -m)" -w repaired "$linux"/*.whl
mkdir -p "$root/dist" && cp repaired/*.whl "$root/dist"

uv venv -q --seed user
PATH=$PWD/user/bin pip install -q --only-binary :all: repaired/*.whl pytest pytest-xdist
PATH=$PWD/user/bin python -m jax_attn check
# Without the AMX tests, which need a compiler for their stand-in.
(cd "$root" && PATH=$scratch/user/bin pytest -q -n 2 -m "not sweep" tests/backends/cpu --ignore=tests/backends/cpu/amx)

build_for aarch64-macos.11.0 -C cmake.define.CMAKE_SYSTEM_NAME=Darwin -C cmake.define.CMAKE_OSX_ARCHITECTURES=arm64 \
  -C cmake.define.CMAKE_INSTALL_NAME_TOOL=true -C install.strip=false

for platform in "linux --archs x86_64,aarch64" macos; do
  (cd "$root" && "$scratch/tools/bin/cibuildwheel" --print-build-identifiers --platform $platform)
done
