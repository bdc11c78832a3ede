"""Plants each CUDA fault of scripts/faults in turn, and checks that verification at first use vetoes the kernel.

The simulator stands in for the GPU. It also stops races that a GPU might let through, so those are counted separately.
The script exits with 1 if a fault passes verification and its entry has no `passes_verification`.
"""

import argparse
import collections
import dataclasses
import functools
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from plant_faults import FAULTS, ROOT, Fault

WRONG_VALUES, STOPPED, PASSED = "vetoed by its values", "stopped by the simulator", "passed"


def kernels_of_call(fault: Fault) -> list[Any]:
    """The kernels that the fault's `call` launches.

    Each word of `call` is a key of `OPTIONS`, a `field=value` of `SampleCall` or `SparseCall`, or one of the special
    words below.
    """
    import jax

    import jax_attn
    from jax_attn._tools.cli.calls import OPTIONS, PagedCall, SampleCall, SparseCall
    from support.checked_kernels import kernels_of

    words = fault.call.split()
    sizes: dict[str, Any] = {
        name: int(value) if value.isdigit() else value == "true" or value
        for name, _, value in (w.partition("=") for w in words)
        if value
    }
    page_dtype = sizes.pop("paged", None)
    kind = PagedCall if page_dtype else SparseCall if "indices" in sizes else SampleCall
    call = kind(head_dim=64, options=tuple(word for word in words if word in OPTIONS))
    call = dataclasses.replace(call, **sizes)

    def passes() -> Any:
        arguments = call.arguments()
        if page_dtype:  # Stacked by layer, so that the layer strides are used too.
            stacked = {name: x[None] for name, x in arguments.items() if name.endswith(("_pages", "_scales"))}
            stacked |= {name: stacked[name].astype(page_dtype) for name in ("key_pages", "value_pages")}
            if page_dtype == "bfloat16":
                stacked |= {"key_scales": None, "value_scales": None}
            if "latent" in words:
                stacked |= {"value_pages": None, "value_scales": None, "value_head_dim": call.value_head_dim}
            if "window" in words:
                stacked["local_window_size"] = (call.keys // 3, 0)
            return jax_attn.paged_attention(**arguments | stacked, layer=0)
        if "shared-values" in words:
            arguments["value"] = arguments["value"][:1]
        if "key-bias" in words:
            arguments["bias"] = arguments["bias"][:, :1]
        varied = {name: arguments.pop(name) for name in ("query", "key", "value", "bias") if name in arguments}
        if "learned-slopes" in words:
            varied["alibi_slopes"] = jax.numpy.asarray(arguments.pop("alibi_slopes"))
        score_mod = arguments.pop("score_mod", None)

        def attention_output(varied: dict[str, Any], learned: Any) -> Any:
            more = {"score_mod": functools.partial(score_mod_with_table, score_mod, learned)} if score_mod else {}
            return jax.tree.leaves(call.function(**varied, **arguments, **more))[0]

        primals = varied, jax.numpy.ones((call.heads, 7))
        if "tangent" in words:
            return jax.jvp(attention_output, primals, primals)
        output, pull_back = jax.vjp(attention_output, *primals)
        return pull_back(output)

    precision = jax.default_matmul_precision(call.precision)
    with jax_attn.use_implementation(f"cuda_{fault.family}", arch=fault.family.replace("sm", "sm_")), precision:
        return kernels_of(passes)


def score_mod_with_table(score_mod: Any, table: Any, score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    """Extends `score_mod` to read each kind of learned operand: per head, distance, query and key, and a gather."""
    score = score_mod(score, batch, head, query, key) * table[head, 0] + table[head, (key - query) % 7]
    return score + table[head, query % 7] * table[head, key % 7] + table[head, query * key % 7]


def outcome_of(number: int) -> tuple[str, str]:
    sys.path.insert(0, str(ROOT / "tests"))
    from jax_attn._backends.cuda.verdicts import Outcome
    from support.checked_kernels import overruns_allowed, verdict_on
    from support.ptx_simulator import SimulatorError
    from support.stand_in_driver.simulated_launches import fused

    fault, stops = FAULTS[number], []
    with tempfile.TemporaryDirectory() as os.environ["JAX_ATTN_CACHE_DIR"], fault.planted_in_cuda(), overruns_allowed():
        for use in kernels_of_call(fault):
            try:
                verdict = verdict_on(use, edit=fused)
            except SimulatorError as error:
                stops.append(str(error).rpartition("`: ")[2][:100])
                continue
            if verdict.outcome is Outcome.WRONG:
                return WRONG_VALUES, str(verdict)
            if verdict.outcome is not Outcome.PASSED:
                raise RuntimeError(f"Fault {number}: {verdict}")
    return (STOPPED, stops[0]) if stops else (PASSED, fault.passes_verification or "AND ITS ENTRY DOES NOT SAY WHY")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names of files or numbers of faults (default: all)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many to try at once")
    flags = parser.parse_args()
    chosen = [n for n, fault in enumerate(FAULTS) if fault.platform == "cuda" and fault.is_selected(n, flags.only)]
    if not chosen:
        parser.error(f"no CUDA fault matches {' '.join(flags.only)}")

    outcomes = collections.defaultdict(list)
    with ProcessPoolExecutor(flags.jobs, get_context("spawn")) as pool:
        for number, (outcome, detail) in zip(chosen, pool.map(outcome_of, chosen), strict=True):
            print(f"{number:3} {FAULTS[number]}\n      {outcome}: {detail}", flush=True)
            outcomes[outcome].append(FAULTS[number])
    print("\n" + ", ".join(f"{len(outcomes[each])} {each}" for each in (WRONG_VALUES, STOPPED, PASSED)))
    return int(not all(fault.passes_verification for fault in outcomes[PASSED]))


if __name__ == "__main__":
    sys.exit(main())
