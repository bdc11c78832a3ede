"""Times `fuse` on the default device: python scripts/time_fuse.py. It needs the extra `models`."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
from gemma import gm
from gemma.gm.math import apply_rope
from jax import Array

import jax_attn
from jax_attn._backends.cpu.backend import processor
from jax_attn._tools.bench import timing

HEADS, KV_HEADS, HEAD_DIM, FEATURES, CAP = 8, 4, 64, 512, 50.0
LENGTHS = (128, 256, 512, 1024, 2048, 4096)


class ByHand(gm.nn.Attention):
    """The same layer and parameters, with a call of jax_attn."""

    def __call__(self, x: Array, positions: Array, cache: None, mask: Array) -> tuple[None, Array]:
        key, value = self.kv_einsum("BSD,CKDH->CBSKH", x)
        query, key = (apply_rope(y, positions, base_frequency=10_000) for y in (self.q_einsum("BTD,NDH->BTNH", x), key))
        output = jax_attn.dot_product_attention(query, key, value, is_causal=True, logits_soft_cap=CAP)
        return None, self.attn_vec_einsum("BTNH,NHD->BTD", output)


def layer_loss(kind: type, parameters: dict | None, x: Array, mask: Array | None = None) -> Array | dict:
    """Without a `mask`, it builds a causal one. Without `parameters`, it returns new ones."""
    layer = kind(
        HEADS, KV_HEADS, FEATURES, HEAD_DIM, gm.nn.AttentionType.GLOBAL, HEAD_DIM**-0.5, attn_logits_soft_cap=CAP
    )
    length = x.shape[1]
    inputs = x, jnp.arange(length)[None], None, jnp.tril(jnp.ones((1, length, length), bool)) if mask is None else mask
    if parameters is None:
        return layer.init(jax.random.key(0), *inputs)
    return jnp.square(layer.apply(parameters, *inputs)[1]).sum()


def compare(functions: Mapping[str, Callable], *arguments: object) -> dict[str, tuple[float, float]]:
    """The median seconds of each function, and the MiB of its temporaries and results."""
    programs = {name: jax.jit(function).lower(*arguments).compile() for name, function in functions.items()}
    works = {name: (timing.Work(partial(program, *arguments)), 3.0) for name, program in programs.items()}
    for work, _ in works.values():
        work.wait(work.start())
    samples = timing.interleave(works, jax.default_backend() == "cpu", failures={})
    memory = {name: program.memory_analysis() for name, program in programs.items()}
    sizes = {name: (each.temp_size_in_bytes + each.output_size_in_bytes) / 2**20 for name, each in memory.items()}
    return {name: (statistics.median(samples[name]), sizes[name]) for name in functions}


def time_layer(length: int, is_mask_given: bool = False) -> None:
    x = jax.random.normal(jax.random.key(1), (1, length, FEATURES))
    original = partial(layer_loss, gm.nn.Attention)
    losses = {"original": original, "fused": jax_attn.fuse(original), "by hand": partial(layer_loss, ByHand)}
    mask = jnp.tril(jnp.ones((1, length, length), bool)) if is_mask_given else None
    found = compare({name: jax.grad(loss, (0, 1)) for name, loss in losses.items()}, original(None, x), x, mask)
    (slow, large), (fused, memory), (by_hand, least) = found.values()
    print(
        f"{length:5} tokens{', mask given' * is_mask_given}: {slow / fused:.2f} times as fast as the original, in "
        f"{memory:.0f} MiB for {large:.0f}; {fused / by_hand:.2f} times the time and {memory / least:.2f} times the "
        "memory of a call by hand"
    )


def time_tracing(layers: int = 24) -> None:
    """JAX's caches are emptied before each trace."""
    kinds = gm.nn.config.make_attention_layers_types(tuple(gm.nn.AttentionType), num_layers=layers)
    sizes = (1000, FEATURES, 4 * FEATURES, HEADS, HEAD_DIM, KV_HEADS)
    config = gm.nn.config.TransformerConfig(
        *sizes, None, True, True, kinds, attn_logits_soft_cap=CAP, sliding_window_size=512
    )
    model, tokens = gm.nn.Transformer(config=config, dtype=jnp.float32), jnp.ones((1, 2048), jnp.int32)
    parameters = jax.eval_shape(model.init, jax.random.key(0), tokens)

    def loss(parameters: dict) -> Array:
        return model.apply(parameters, tokens).logits.sum()

    def seconds(function: Callable) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(function).trace(parameters)
        return time.perf_counter() - start

    for name, transform in (("forward", lambda function: function), ("gradient", jax.grad)):
        pairs = [(seconds(transform(loss)), seconds(transform(jax_attn.fuse(loss)))) for _ in range(5)]
        original, fused = map(statistics.median, zip(*pairs, strict=True))
        print(f"Tracing {layers} layers, {name}: {fused:.2f} s, {fused / original:.2f} times the original's")


if __name__ == "__main__":
    print(processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind)
    for each in LENGTHS:
        time_layer(each)
    time_layer(LENGTHS[-1], is_mask_given=True)
    time_tracing()
