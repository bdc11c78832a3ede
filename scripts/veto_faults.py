"""Plants each CUDA fault of scripts/faults in turn, and asks verification at first use, alone, for its verdict.

The simulator stands in for the GPU. It also stops races that a GPU might let through, so those are counted apart. It
exits with 1 if a fault passes whose entry does not say why it must.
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


def kernels_with(fault: Fault) -> list[Any]:
    """Those of the fault's call, whose words are keys of `OPTIONS`, fields of `SampleCall`, or named below."""
    import jax

    import jax_attn
    from jax_attn._tools.cli.calls import OPTIONS, PagedCall, SampleCall
    from support.checked_kernels import kernels_of

    words = fault.call.split()
    sizes: dict[str, Any] = {
        name: int(value) if value.isdigit() else value for name, _, value in (w.partition("=") for w in words) if value
    }
    stored = sizes.pop("paged", None)
    call = (PagedCall if stored else SampleCall)(head_dim=64, options=tuple(word for word in words if word in OPTIONS))
    call = dataclasses.replace(call, **sizes)

    def passes() -> Any:
        arguments = call.arguments()
        if stored:  # In a stack of layers.
            stacked = {name: x[None] for name, x in arguments.items() if name.endswith(("_pages", "_scales"))}
            stacked |= {name: stacked[name].astype(stored) for name in ("key_pages", "value_pages")}
            return jax_attn.paged_attention(**arguments | stacked, layer=0)
        if "shared-values" in words:
            arguments["value"] = arguments["value"][:1]
        if "key-bias" in words:
            arguments["bias"] = arguments["bias"][:, :1]
        varied = {name: arguments.pop(name) for name in ("query", "key", "value", "bias") if name in arguments}
        if "learned-slopes" in words:
            varied["alibi_slopes"] = jax.numpy.asarray(arguments.pop("alibi_slopes"))
        score_mod = arguments.pop("score_mod", None)

        def attend(varied: dict[str, Any], learned: Any) -> Any:
            more = {"score_mod": functools.partial(with_learned, score_mod, learned)} if score_mod else {}
            return jax.tree.leaves(jax_attn.dot_product_attention(**varied, **arguments, **more))[0]

        primals = varied, jax.numpy.ones((call.heads, 7))
        if "tangent" in words:
            return jax.jvp(attend, primals, primals)
        output, pull_back = jax.vjp(attend, *primals)
        return pull_back(output)

    with jax_attn.use_implementation(f"cuda_{fault.family}", arch=fault.family.replace("sm", "sm_")):
        return kernels_of(passes)


def with_learned(score_mod: Any, table: Any, score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    """It reads a learned operand of each kind: for a head, a query, a key and a distance, and a table of both."""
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
        for use in kernels_with(fault):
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
    chosen = [n for n, fault in enumerate(FAULTS) if fault.platform == "cuda" and fault.is_among(n, flags.only)]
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
