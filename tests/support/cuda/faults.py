"""Faults in the kernels' sources that give wrong numbers and no error, on a GPU as on the stand-in."""

from unittest import mock

from jax_attn._backends.cuda import nvrtc

# A stride of wgmma's descriptors, as a misread manual would have it. It is in both of Hopper's kernels.
HOPPER = ("sm90/mma.cuh", "kNextEightRows = 8 * Tile::kSpan / 16", "kNextEightRows = 0 * Tile::kSpan / 16")
# In the forward kernels of both families.
SOFTMAX = ("attention/softmax.cuh", "fmaf(sum_[r], decay_[r],", "fmaf(sum_[r], 1.0f,")
TANGENT = ("attention/score_tangent.cuh", "tangent *= history.cap_slope;", "tangent *= 1;")
PAGES = ("sm80/stored.cuh", "slot) + layer * scales.layer;", "slot);")
FUNCTION = ("attention/learned_sums.cuh", "distance < 32; distance", "distance < 16; distance")


def planted(fault):
    file, right, wrong = fault
    sources = nvrtc.sources()
    assert sources[file].count(right) == 1
    return mock.patch.object(nvrtc, "sources", lambda: sources | {file: sources[file].replace(right, wrong)})
