// `gemm`, the matrix product on packed panels, and the `GemmScope` that a work item must hold to call it.
#pragma once

#ifdef JAX_ATTN_AMX
#include "cpu/kernels/amx_gemm.h"
#else
#include "cpu/kernels/vector_gemm.h"
#endif
