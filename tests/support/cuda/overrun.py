"""Writes one number past the end of a result. With this, scripts/gpu.sh proves that the sanitizer sees overruns."""

import sys
from pathlib import Path

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.cuda.toy_kernels import run_kernel

arch = f"sm_{jax.devices('cuda')[0].compute_capability.replace('.', '')}"
run_kernel(np.zeros(1024, np.float32), "p.output[1024] = 1;", arch=arch, name="jax_attn_overrun")
