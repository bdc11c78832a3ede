"""The modules' layers in plain JAX, batch-major and unfused, as references that can be differentiated."""

import jax
import jax.numpy as jnp
import numpy as np

LATENT = {"kv_lora_rank": 12, "qk_nope_head_dim": 3, "qk_rope_head_dim": 4, "value_head_dim": 5}


def reference(function):
    """The references broadcast and promote as NumPy does."""
    return jax.numpy_rank_promotion("allow")(jax.numpy_dtype_promotion("standard")(function))


def dense(parameters, x, contracted=1):
    return jnp.tensordot(x, parameters["kernel"], contracted) + parameters.get("bias", 0)


def rms_norm(x, epsilon, scale=1):
    return x * (jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) ** -0.5 * scale


def rotated(x, angles, interleaved=False):
    """`angles` broadcasts to [B,T,pairs], and covers all the features."""
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, axis=-1)
    turned = (first + 1j * second) * jnp.exp(1j * jnp.asarray(angles, float)[..., None, :])
    return jnp.stack([turned.real, turned.imag], axis=-1 if interleaved else -2).reshape(x.shape)


def attention(query, key, value, *, is_causal=True, left=None, scale=None, cap=None, bias=0):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = jnp.einsum("btnd,bsnd->bnts", query, key) * (scale or query.shape[-1] ** -0.5)
    scores = (cap * jnp.tanh(scores / cap) if cap else scores) + bias
    behind = np.arange(query.shape[1])[:, None] - np.arange(key.shape[1])
    is_visible = ((behind >= 0) | (not is_causal)) & (behind <= (np.inf if left is None else left))
    return jnp.einsum("bnts,bsnd->btnd", jax.nn.softmax(jnp.where(is_visible, scores, -np.inf)), value)


def projected_output(parameters, heads, x):
    gate = jax.nn.sigmoid(dense(parameters["gate"], x)) if "gate" in parameters else 1
    return dense(parameters["out"], heads * gate, 2)


@reference
def multi_head(parameters, x, angles, *, epsilon=1e-6, value_norm=False, shared=None, **options):
    """What it computes follows from which parameters there are. Returns the output, and the key and value."""

    def placed(name):
        heads, norm = dense(parameters[name], x), parameters.get(f"{name}_ln")
        return rotated(heads if norm is None else rms_norm(heads, epsilon, norm["scale"]), angles)

    if shared is None:
        value = dense(parameters.get("value", parameters["key"]), x)
        shared = placed("key"), rms_norm(value, epsilon) if value_norm else value
    return projected_output(parameters, attention(placed("query"), *shared, **options), x), shared


@reference
def latent_key(parameters, x, angles=None, *, epsilon=1e-6, interleaved=False, rope_scale=1):
    """What the cache holds: [B,T,1,rank + rotary]. By default the angles are those of the base 10,000."""
    rank = len(parameters["kv_ln"]["scale"])
    latent, rotary = jnp.split(dense(parameters["kv_down"], x)[:, :, None], [rank], axis=-1)
    rotary = rope_scale * rotated(rotary, default_angles(rotary) if angles is None else angles, interleaved)
    return jnp.concatenate([rms_norm(latent, epsilon, parameters["kv_ln"]["scale"]), rotary], axis=-1)


def default_angles(x):
    return np.arange(x.shape[1])[:, None] * 1e4 ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False)


@reference
def latent(parameters, x, angles=None, *, epsilon=1e-6, interleaved=False, rope_scale=1, stored=None, **options):
    """MLA in the expanded form. `stored` replaces the latent keys."""
    rank, _, content_dim = parameters["key_up"]["kernel"].shape
    if "query" in parameters:
        query = dense(parameters["query"], x)
    else:
        low_rank = rms_norm(dense(parameters["query_down"], x), epsilon, parameters["query_ln"]["scale"])
        query = dense(parameters["query_up"], low_rank)
    content, rotary = jnp.split(query, [content_dim], axis=-1)
    angles = default_angles(rotary) if angles is None else angles
    query = jnp.concatenate([content, rope_scale * rotated(rotary, angles, interleaved)], axis=-1)
    if stored is None:
        stored = latent_key(parameters, x, angles, epsilon=epsilon, interleaved=interleaved, rope_scale=rope_scale)
    key, value = (dense(parameters[name], stored[:, :, 0, :rank]) for name in ("key_up", "value_up"))
    key = jnp.concatenate([key, jnp.repeat(stored[..., rank:], key.shape[2], axis=2)], axis=-1)
    return projected_output(parameters, attention(query, key, value, **options), x)
