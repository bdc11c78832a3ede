"""Flax's NNX leans on JAX's internals, so some pairs of their versions cannot import it. The rest must not need it."""

import subprocess
import sys

import flax
import jax
import pytest

pytestmark = pytest.mark.interface

LINEN = """
import jax, numpy, jax_attn
from flax import linen

x = jax.random.normal(jax.random.key(0), (1, 4, 8))
expected, variables = linen.MultiHeadAttention(2).init_with_output(jax.random.key(1), x)
fused = linen.MultiHeadAttention(2, attention_fn=jax_attn.flax_attention_fn)
for layer in (fused, jax_attn.linen.MultiHeadAttention(2)):
    output, sown = layer.apply(variables, x, sow_weights=True, mutable="intermediates")
    numpy.testing.assert_allclose(output, expected, atol=1e-2)
    assert sown["intermediates"]["attention_weights"][0].shape == (1, 2, 4, 4)
"""


def without_nnx(code):
    code = f"import sys; sys.modules['flax.nnx'] = None\n{code}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_our_nnx_names_the_versions_and_the_remedy():
    last_line = without_nnx("import jax_attn; jax_attn.nnx").stderr.splitlines()[-1]
    assert last_line.startswith("ImportError")
    for words in (f"Flax {flax.__version__}", f"jax {jax.__version__}", "pip install '.[nnx]'"):
        assert words in last_line


@pytest.mark.slow
def test_the_linen_layers_run():
    ended = without_nnx(LINEN)
    assert ended.returncode == 0, ended.stderr
