"""The costs that `explain` reports, which count the lengths and offsets that are known."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jax_attn._api import integers
from jax_attn._problem import Pass, Problem
from jax_attn._problem.cost import PassCost, SequenceSizes, pass_bytes, pass_flops

_SIZES = ("query_seq_lengths", "key_value_seq_lengths", "query_offset", "query_starts", "cu_seqlens_q", "cu_seqlens_k")
_OTHER_MASKS = ("query_segment_ids", "query_positions", "mask", "mask_mod")


def costs_of(
    whole: Problem, shard: Problem, passes: Sequence[Pass], given: Mapping[str, object]
) -> dict[str, PassCost]:
    """By the name of the pass. `given` has the user's arguments. Each device counts an equal share of the FLOPs."""
    if any(map(jax.export.is_symbolic_dim, whole.config.sizes(whole.shapes).values())):
        return {}
    sizes = _sequence_sizes(whole, given)
    devices = _all_scores(whole) // _all_scores(shard)
    used_share = int(sizes.keys.sum()) / max(whole.batch * whole.key_length, 1)
    return {
        each.name: PassCost(pass_flops(whole, each, sizes) // devices, pass_bytes(shard, each, used_share))
        for each in passes
    }


def _all_scores(call: Problem) -> int:
    return max(call.batch * call.heads * call.query_length * call.key_length, 1)


def describe_costs(costs: Mapping[str, PassCost], given: Mapping[str, object]) -> list[str]:
    lines = [f"{name} cost: {cost.flops:.3g} FLOPs, {cost.bytes:.3g} bytes" for name, cost in costs.items()]
    uncounted = [name for name in _OTHER_MASKS if given.get(name) is not None]
    uncounted += [name for name in (*_SIZES, "local_window_size") if _is_traced(given.get(name))]
    return lines + [f"estimated without the values of `{'`, `'.join(uncounted)}`"] * bool(lines and uncounted)


def _is_traced(value: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(value))


def _sequence_sizes(call: Problem, given: Mapping[str, object]) -> SequenceSizes:
    """The call's operands are traced by now, so this reads the user's own arguments, which have passed their checks."""
    values = {name: x for name in _SIZES if (x := given.get(name)) is not None and not _is_traced(x)}
    known = {name: x.astype(np.int64) for name, value in values.items() if (x := integers.if_known(value)) is not None}
    queries, keys, _ = SequenceSizes.assumed(call)

    def per_example(name: str) -> np.ndarray:
        return np.broadcast_to(known[name], call.batch_shape()).ravel()

    if "query_seq_lengths" in known:
        queries = per_example("query_seq_lengths").clip(0, call.query_length)
    if "key_value_seq_lengths" in known:
        keys = per_example("key_value_seq_lengths").clip(0, call.key_length)
    if "query_starts" in known:
        queries = np.diff(known["query_starts"])
    key_bounds = "cu_seqlens_q" if given.get("cu_seqlens_k") is None else "cu_seqlens_k"
    if "cu_seqlens_q" in known and key_bounds in known:
        queries, keys = np.diff(known["cu_seqlens_q"]), np.diff(known[key_bounds])

    is_top_left = given.get("causal_alignment", "top_left") == "top_left"
    is_top_left &= not any(given.get(name) is not None for name in ("page_table", "cu_seqlens_q", "query_positions"))
    offsets = np.zeros_like(keys) if is_top_left else keys - queries
    if "query_offset" in known:
        return SequenceSizes(queries, keys, offsets + per_example("query_offset"))
    return SequenceSizes(queries, keys, offsets if given.get("query_offset") is None else keys - queries)
