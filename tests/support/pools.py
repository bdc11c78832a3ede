"""Paged calls made from dense ones, which the reference then judges one sequence at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_attn
from support import harness
from support.random_cases import MASK_MODS, SCORE_MODS

INT8, FLOAT8 = np.dtype(np.int8), np.dtype(jnp.float8_e4m3fn)
BAD_ENTRIES = (-1, 2**30, -(2**31))


class Pool:
    """Sequences of these `lengths`, whose last `rows` tokens are the queries. Pages that no token has hold NaN.

    The stored numbers and scales multiply exactly in every dtype, so the usual rule of accuracy holds.
    """

    def __init__(
        self,
        lengths,
        rows,
        *,
        dtype,
        page_size=16,
        heads=4,
        key_heads=2,
        dim=32,
        value_dim=None,
        stored=None,
        scales=None,
        layers=None,
        latent=False,
        seed=0,
    ):
        self.lengths, self.rows, rng = (
            np.array(lengths, np.int32),
            np.array(rows, np.int32),
            np.random.default_rng(seed),
        )
        entries = -(-max(lengths) // page_size) + 1
        pages = len(lengths) * entries + 1
        table = rng.permutation(pages)[1:].reshape(len(lengths), entries).astype(np.int32)
        is_read = np.arange(entries)[None] * page_size < self.lengths[:, None]
        self.arguments = {"page_table": np.where(is_read, table, rng.choice([-1, 2**30], table.shape)).astype(np.int32)}
        self.arguments["key_value_seq_lengths"] = self.lengths
        self.dense = harness.make_inputs(
            len(lengths), max(*rows, 1), entries * page_size, heads, key_heads, dim, value_dim, dtype=dtype, seed=seed
        )
        is_token = np.arange(entries * page_size)[None] < self.lengths[:, None]

        def in_pages(x, spare):
            pool = np.full((layers or 1, pages, page_size, *x.shape[2:]), spare, x.dtype)
            x = np.where(np.expand_dims(is_token, (*range(2, x.ndim),)), x, pool.flat[0])
            pool[(layers or 1) // 2, table] = x.reshape(*table.shape, *pool.shape[2:])
            return pool if layers else pool[0]

        for name in ("key", "value")[: 2 - latent]:
            kind, x = np.dtype(stored or dtype), self.dense[name].astype(np.float32)
            x = (x * 40).clip(-128, 127) if kind == INT8 else x if kind == dtype else x.astype(FLOAT8)
            x, factors = x.astype(kind), np.ones((), np.float32)
            if kind == INT8:
                self.arguments[f"{name}_scales"] = 1
            if scales:
                shape = {"one": (), "heads": (key_heads,), "tokens": x.shape[:3]}[scales]
                factors = np.exp2(rng.integers(-1, 1, shape) - 5 * (kind == INT8)).astype(np.float32)
                self.arguments[f"{name}_scales"] = (
                    in_pages(factors, np.nan) if scales == "tokens" else np.array(factors)
                )
            self.dense[name] = (x.astype(np.float32) * factors[..., None]).astype(dtype)
            self.arguments[f"{name}_pages"] = in_pages(x, 127 if kind == INT8 else np.nan)
        if latent:
            self.dense["value"] = self.dense["key"][..., :value_dim]
            self.arguments |= {"value_pages": None, "value_head_dim": value_dim}
        if layers:
            self.arguments["layer"] = np.array(layers // 2, np.int32)

    def free_before(self, window):
        """Spoils each slot before a sequence's first window, and the entries of the pages that lie wholly there."""
        table, layer = self.arguments["page_table"], self.arguments.get("layer", ...)
        page_size = self.arguments["key_pages"].shape[-3]
        for sequence, freed in enumerate((self.lengths - self.rows - window).clip(0)):
            pages, slots = table[sequence, np.arange(freed) // page_size], np.arange(freed) % page_size
            for name, x in self.arguments.items():
                if name.endswith(("_pages", "_scales")) and np.ndim(x) > 1:
                    x[layer][pages, slots] = 127 if x.dtype == INT8 else np.nan
            table[sequence, : freed // page_size] = np.resize([*BAD_ENTRIES, 0], freed // page_size)

    @property
    def starts(self):
        return np.cumsum([0, *self.rows], dtype=np.int32)

    def padded(self):
        is_row = np.arange(self.dense["query"].shape[1])[None] < self.rows[:, None]
        query = np.where(is_row[..., None, None], self.dense["query"], np.nan).astype(self.dense["query"].dtype)
        return self.arguments | {"query": query, "query_seq_lengths": self.rows}

    def ragged(self, spare_rows=3):
        parts = [x[:count] for x, count in zip(self.dense["query"], self.rows, strict=True)]
        query = np.concatenate([*parts, np.full((spare_rows, *parts[0].shape[1:]), np.nan, parts[0].dtype)])
        return self.arguments | {"query": query, "query_starts": self.starts}

    def as_padded(self, x, empty, padding=None):
        """From a ragged result, whose spare rows must be `empty`."""
        assert (x[self.starts[-1] :] == empty).all()
        padded = np.full((*self.dense["query"].shape[:2], *x.shape[1:]), empty if padding is None else padding, x.dtype)
        for example, (start, count) in enumerate(zip(self.starts, self.rows, strict=False)):
            padded[example, :count] = x[start : start + count]
        return padded

    def check(self, backend, *, ragged, **options):
        output, log_sum_exp = run((self.ragged() if ragged else self.padded()) | options)
        if ragged:
            output, log_sum_exp = self.as_padded(output, 0), self.as_padded(log_sum_exp, -np.inf, options.get("sinks"))
        self.assert_right(backend, {"output": output, "log_sum_exp": log_sum_exp}, **options)

    def assert_right(self, backend, got, **options):
        placing = {
            "query_seq_lengths": self.rows,
            "key_value_seq_lengths": self.lengths,
            "causal_alignment": "bottom_right",
        }
        harness.assert_matches_reference(backend, got, self.dense | placing | {"is_causal": True} | options)


def jitted(function, arguments):
    """It takes the arrays among the arguments, which come with it."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray | jax.Array)}
    return jax.jit(lambda arrays: function(**arguments | arrays)), arrays


def run(arguments):
    function, arrays = jitted(
        functools.partial(harness.taking_learned(jax_attn.paged_attention), return_residual=True), arguments
    )
    return jax.device_get(function(arrays))


def random_call(seed, dtypes):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    lengths = rng.integers(pick(80, 700), size=pick(1, 3, 5)) + 8
    rows = [min(length, pick(0, 1, 1, 4, 17, 100)) for length in lengths]
    rows[0] = max(rows[0], 1)
    stored, key_heads, latent = pick(None, None, INT8, FLOAT8), pick(1, 2, 3), pick(False, False, True)
    heads, dim = key_heads * pick(1, 2, 5, 8), pick(16, 64, 104, 128)
    pool = Pool(
        lengths,
        rows,
        dtype=pick(*dtypes),
        page_size=pick(1, 7, 16, 48, 128),
        heads=heads,
        key_heads=key_heads,
        dim=dim,
        value_dim=pick(8, dim),
        stored=stored,
        scales=pick("one", "heads", "tokens") if stored is INT8 else pick(None, "tokens"),
        layers=pick(None, 2),
        latent=latent,
        seed=seed,
    )
    options = {
        "is_causal": False,
        "local_window_size": pick((30, 0), (100, 2), np.array([65, 0])),
        "alibi_slopes": rng.random(heads, np.float32) / 16,
        "logits_soft_cap": 3.0,
        "sinks": rng.standard_normal(heads, np.float32),
        "scale": np.array(-0.1, np.float32),
        "score_mod": pick(*SCORE_MODS),
        "mask_mod": pick(*MASK_MODS),
    }
    options = {name: x for name, x in options.items() if rng.random() < 0.3}
    if "local_window_size" in options:
        pool.free_before(options["local_window_size"][0])
    learned = {"learned": rng.standard_normal((heads, 16), np.float32)} if "score_mod" in options else {}
    return pool, options | learned | {"ragged": pick(True, True, False)}
