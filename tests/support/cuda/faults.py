"""Faults in the kernels' sources that give wrong numbers and no error, on a GPU as on the stand-in."""

from unittest import mock

from jax_attn._backends.cuda import nvrtc

# Each fault is (file, correct text, faulty text).
# A wrong stride in wgmma's descriptors, which affects Hopper's forward and backward kernels.
HOPPER = (
    "sm90/mma.cuh",
    "kNextEightRows = 8 * Tile::kSwizzleBytes / 16",
    "kNextEightRows = 0 * Tile::kSwizzleBytes / 16",
)
# A missing rescale of the row sums, which affects the forward kernels of both families.
SOFTMAX = ("attention/softmax.cuh", "fmaf(sum_[r], correction_[r],", "fmaf(sum_[r], 1.0f,")
TANGENT = ("attention/score_tangent.cuh", "tangent *= intermediates.cap_derivative;", "tangent *= 1;")
PAGES = ("sm80/kv_cache_loader.cuh", "slot) + layer * scales.layer;", "slot);")
FUNCTION = ("attention/mod_gradients.cuh", "distance < 32; distance", "distance < 16; distance")
SPARSE = ("sm80/sparse_backward.cu", "multiply(terms, scale);", "")


def planted(fault):
    """A context manager within which NVRTC compiles the faulty source."""
    file, right, wrong = fault
    sources = nvrtc.sources()
    assert sources[file].count(right) == 1
    return mock.patch.object(nvrtc, "sources", lambda: sources | {file: sources[file].replace(right, wrong)})
