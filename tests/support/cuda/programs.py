"""Whole programs as users write them, each with its arguments' shardings and the reference's inputs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jax_attn
from support.harness import make_inputs

OPTIONS = {"is_causal": True, "causal_alignment": "bottom_right"}  # What every program computes.
attention = functools.partial(jax_attn.dot_product_attention, is_causal=True)


def forward(arrays):
    return {"output": attention(arrays["query"], arrays["key"], arrays["value"])}


def backward(arrays, attention=attention):
    output, pull_back = jax.vjp(attention, arrays["query"], arrays["key"], arrays["value"])
    return {"output": output} | dict(zip(("d_query", "d_key", "d_value"), pull_back(arrays["d_output"]), strict=True))


def decode(arrays):
    options = {"causal_alignment": "bottom_right", "key_value_seq_lengths": arrays["key_value_seq_lengths"]}
    return {"output": attention(arrays["query"], arrays["key"], arrays["value"], **options)}


def ring(arrays):
    shard = functools.partial(jax_attn.ring_attention, axis_name="x", is_causal=True)
    return backward(arrays, jax.shard_map(shard, in_specs=P(None, "x"), out_specs=P(None, "x")))


class Program(NamedTuple):
    function: Callable
    spec: P
    sizes: tuple  # Of `make_inputs`.

    def mesh(self, devices):
        return jax.set_mesh(jax.sharding.Mesh(devices, "x") if len(devices) > 1 or self.function is ring else None)

    def inputs(self, seed):
        inputs = make_inputs(*self.sizes, dtype=jnp.bfloat16, seed=seed)
        if self.function is decode:
            inputs["key_value_seq_lengths"] = np.random.default_rng(seed).integers(1, 600, 4, np.int32)
        return inputs

    def placed(self, inputs):
        return jax.device_put(inputs, None if jax.sharding.get_abstract_mesh().empty else self.spec)


PROGRAMS = {
    "forward": Program(forward, P("x"), (4, 150, 150, 2, 1)),
    "backward": Program(backward, P("x"), (4, 150, 150, 2, 1)),
    "decode": Program(decode, P("x"), (4, 1, 600, 2, 1)),
    "ring": Program(ring, P(None, "x"), (1, 520, 520, 1, 1)),
}
