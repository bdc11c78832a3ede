#!/usr/bin/env bash
# A wheel built from the sdist, and a Git URL, each install into a clean environment outside the checkout. There they
# train a model and compile CUDA kernels. It needs uv.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

try() {
  echo "== $1"
  uv venv -q --clear environment
  uv pip install -q --python environment "jax-attn[examples] @ $1" nvidia-cuda-nvrtc
  environment/bin/python "$root/examples/train_sharded.py" --steps 10 --sequence-length 128 --layers 1 2>/dev/null |
    tee training.log
  grep -q "Attention: cpu" training.log
  for arch in sm_80 sm_90a; do
    JAX_ATTN_CACHE_DIR=$(mktemp -d -p .) environment/bin/python -m jax_attn compile --arch $arch --head-dim 64
  done
}

uv build -q --sdist --out-dir . "$root"
try "file://$(realpath ./*.tar.gz)"
# A repository of its own, since the checkout may be shallow.
git init -q repository
git -C "$root" archive HEAD | tar -x -C repository
git -C repository add .
git -C repository -c user.name=test -c user.email=test@localhost commit -qm test
try "git+file://$PWD/repository"
uv build -q --wheel --out-dir . ./*.tar.gz
try "file://$(realpath ./*.whl)"

echo "== The installed types"
uv pip install -q --python environment mypy
environment/bin/mypy --cache-dir=/dev/null --follow-imports=silent "$root/tests/install/typed_use.py"
