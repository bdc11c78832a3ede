"""The CPU kernels' results must not depend on how their work is divided."""

from jax_attn._extension import native
from support.harness import Backend, assert_matches_reference, run


def check_on_threads(inputs, counts, **how):
    """They are right, and have the same bits with each count of threads."""
    results = []
    for threads in counts:
        native.cpu.assume_threads(threads)
        results.append(run(inputs, **how))
    assert results[0]["output"].dtype == inputs["query"].dtype
    assert_matches_reference(Backend("cpu"), results[0], inputs)
    for other in results[1:]:
        for name, x in other.items():
            assert x.tobytes() == results[0][name].tobytes(), name
