#!/usr/bin/env bash
# Installs from each URL that it is given into a clean environment outside the checkout, where the package must run
# the README's sample, train a model, compile CUDA kernels and have its types. `git` stands for a Git URL of the
# checkout. It needs uv.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
extras=$(sed -n 's/^To use it.*, run `pip install "\.\(\[[a-z,]*\]\)"`.*/\1/p' "$root/README.md")
sed -n '/^```python$/,/^```$/{/^```/!p}' "$root/README.md" >sample.py

for url in "$@"; do
  if [[ $url == git ]]; then # A repository of its own, since the checkout may be shallow.
    git init -q repository
    git -C "$root" archive HEAD | tar -x -C repository
    git -C repository add .
    git -C repository -c user.name=test -c user.email=test@localhost commit -qm test
    url=git+file://$PWD/repository
  fi
  echo "== $url"
  uv venv -q --clear environment
  uv pip install -q --python environment "jax-attn$extras @ $url"
  environment/bin/python sample.py | grep "cpu would run"
  uv pip install -q --python environment "jax-attn[examples] @ $url" nvidia-cuda-nvrtc mypy
  environment/bin/python "$root/examples/train_sharded.py" --steps 10 --sequence-length 128 --layers 1 2>/dev/null |
    tee training.log
  grep -q "Attention: cpu" training.log
  for arch in sm_80 sm_90a; do
    JAX_ATTN_CACHE_DIR=$(mktemp -d -p .) environment/bin/python -m jax_attn compile --arch $arch --head-dim 64
  done
  environment/bin/mypy --follow-imports=silent "$root/tests/project/install/typed_use.py"
done
