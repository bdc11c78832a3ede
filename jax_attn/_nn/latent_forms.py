"""The two forms of multi-head latent attention (MLA), which compute the same function.

A token has one latent key, `[latent, rotary]`, and a query head is `[content, rotary]`.

- The expanded form projects each latent up to a key and a value for every head. Its scores are cheap.
- The absorbed form multiplies each query's content by the transposed key projection, attends to the latent keys as they
  are, and applies the value projection to the output. Its scores cost more, but it does no work for each cached token.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._nn.settings import LatentAttributes
from jax_attn._nn.sublayers import Projector
from jax_attn._nn.surrogate import with_derivatives_of
from jax_attn._problem import Layout

# Attention of a query, a key and a value with some options. It returns the output and any further results.
AttendToHeads = Callable[[Sequence[Array], Mapping[str, object]], list[Array]]


class LatentForms(NamedTuple):
    """Converts between the forms. Queries and keys are in the module's layout, and RoPE has been applied."""

    module: LatentAttributes
    projector: Projector

    def attend(self, attend: AttendToHeads, query: Array, key: Array, options: Mapping[str, object]) -> list[Array]:
        """Attention without a cache. It is expanded, unless its numbers must be those of decoding."""
        expanded = attend((query, *self.expand(key)), options)
        if not options.get("batch_invariant"):
            return expanded
        # The absorbed form gives only the values. Its backward pass is slower, and too wide for the CUDA kernels.
        query, key = jax.lax.stop_gradient((query, key))
        heads = (jax.lax.stop_gradient(self.absorb(query)), key, key[..., : self.module.kv_lora_rank])
        sown_once = {name: x for name, x in options.items() if name != "module"}
        output, *statistics = attend(heads, self.absorbed_options(sown_once))
        return list(map(with_derivatives_of, (self.restore(output), *statistics), expanded))

    def expand(self, key: Array) -> tuple[Array, Array]:
        """Every head's key and value, from the latent keys."""
        latent, rotary = jnp.split(key, [self.module.kv_lora_rank], axis=-1)
        content, value = (self._project(name, latent, "{tokens}r,rnd->{heads}d") for name in ("key_up", "value_up"))
        return jnp.concatenate([content, jnp.broadcast_arrays(rotary, content[..., :1])[0]], axis=-1), value

    def absorb(self, query: Array) -> Array:
        """The queries that score the latent keys as the given ones score the expanded keys."""
        content, rotary = jnp.split(query, [self.module.qk_nope_head_dim], axis=-1)
        return jnp.concatenate([self._project("key_up", content, "{heads}d,rnd->{heads}r"), rotary], axis=-1)

    def absorbed_options(self, options: Mapping[str, object]) -> dict[str, object]:
        """The default scale goes by the head dim of the expanded form."""
        return {"scale": (self.module.qk_nope_head_dim + self.module.qk_rope_head_dim) ** -0.5, **options}

    def restore(self, output: Array) -> Array:
        """The expanded form's output, from the absorbed form's."""
        return self._project("value_up", output, "{heads}r,rnd->{heads}d")

    def _project(self, name: str, x: Array, subscripts: str) -> Array:
        """A product with a kernel of [rank, heads, dim]. `{tokens}` stands for `{heads}` without the head axis."""
        layout, sharding = self.projector.layout, jax.typeof(x).sharding
        spec, of_kernel = [*sharding.spec[:-1], None], jax.typeof(self.projector.bare_kernels[name]).sharding
        if subscripts.startswith("{tokens}"):
            x, spec[layout.head_axis] = x.squeeze(layout.head_axis), of_kernel.spec[1]
            sharding = of_kernel if of_kernel.spec[1] else sharding
        tokens, heads = ("...t", "...nt") if layout is Layout.HEADS_FIRST else ("...", "...n")
        result = sharding.update(spec=jax.P(*spec)) if any((*spec, *of_kernel.spec)) else None
        return self.projector.dense(name, x, subscripts.format(tokens=tokens, heads=heads), result)
