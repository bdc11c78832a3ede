"""A machine with GPUs, as JAX's real CUDA plugin sees one. docs/internals/simulator.md says what is real.

A process that has the variables of `environment()` finds the GPUs by itself. To run any command so:

    PYTHONPATH=tests python -m support.stand_in_driver --gpus 4 python examples/train_sharded.py --steps 2
"""

import dataclasses
import json
import os
from pathlib import Path

_FOLDER = Path(__file__).parent
_VARIABLE = "STAND_IN_GPU"
_XLA_FLAGS = (
    # XLA's own kernels reach the driver as PTX, through bin/ptxas.
    f"--xla_gpu_cuda_data_dir={_FOLDER}",
    "--xla_gpu_enable_libnvptxcompiler=false",
    "--xla_gpu_enable_libnvjitlink=false",
    # There is no cuBLAS, no clock, and no PTX for the kernels that are compiled into the plugin.
    "--xla_gpu_cublas_fallback=false",
    "--xla_gpu_gemm_rewrite_size_threshold=1000000000000",
    "--xla_gpu_enable_triton_gemm=false",
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_enable_nccl_comm_splitting=false",
    "--xla_gpu_unsupported_use_all_reduce_one_shot_kernel=false",
)


@dataclasses.dataclass(frozen=True)
class Machine:
    """The last four are patterns for kernels' names.

    A launch that matches `hang` never returns, one that matches `fault` breaks the context, one that matches `abort`
    ends the process, and one that matches `refuse` is refused by the driver.
    """

    gpus: int = 1
    capability: int = 90
    multiprocessors: int = 132
    driver: str = "580.0.0"
    hang: str = ""
    fault: str = ""
    abort: str = ""
    refuse: str = ""

    @classmethod
    def of_this_process(cls):
        return cls(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    def environment(self):
        def before(name, separator, *values):
            return {name: separator.join([*map(str, values), *filter(None, [os.environ.get(name)])])}

        return os.environ | {
            _VARIABLE: json.dumps(dataclasses.asdict(self)),
            "JAX_PLATFORMS": "cuda,cpu",
            "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            **before("XLA_FLAGS", " ", *_XLA_FLAGS),
            **before("PYTHONPATH", os.pathsep, _FOLDER / "site", _FOLDER.parents[1]),
            **before("PATH", os.pathsep, _FOLDER / "bin"),
        }
