"""The launcher declares its part of the driver API itself. Here the compiler compares that with NVIDIA's cuda.h."""

import re
from pathlib import Path

import pytest
from cuda import pathfinder

from jax_attn._backends.cuda.parameters import DATA_TYPE_CODES, SWIZZLE_CODES
from support.stand_in_driver import driver as stand_in
from support.stand_in_driver.libraries import compile_cpp

CSRC = Path(__file__).parents[4] / "csrc"

PREAMBLE = """
#include <cuda.h>
#include <type_traits>
#include "cuda/driver.h"
using namespace jax_attn::cuda;

template <class Ours> struct Theirs { using type = Ours; };
#define STANDS_FOR(Ours, Type)                         \\
  template <> struct Theirs<Ours> { using type = Type; }; \\
  static_assert(sizeof(Ours) == sizeof(Type) && alignof(Ours) >= alignof(Type));
template <> struct Theirs<TensorMap*> { using type = CUtensorMap*; };
STANDS_FOR(TensorMap, CUtensorMap)
STANDS_FOR(Result, CUresult)
STANDS_FOR(FunctionAttribute, CUfunction_attribute)
STANDS_FOR(TensorMapDataType, CUtensorMapDataType)
STANDS_FOR(TensorMapSwizzle, CUtensorMapSwizzle)
STANDS_FOR(TensorMapInterleave, CUtensorMapInterleave)
STANDS_FOR(TensorMapL2Promotion, CUtensorMapL2promotion)
STANDS_FOR(TensorMapFill, CUtensorMapFloatOOBfill)

#define TEXT(name) #name
#define EXPANDED(name) TEXT(name)

template <class... Arguments>
auto signature(Symbol<Arguments...>) -> CUresult (*)(typename Theirs<Arguments>::type...);
"""

CONSTANTS = {
    "CUDA_SUCCESS": "Result::kSuccess",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "Result::kNoBinaryForGpu",
    "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": "FunctionAttribute::kMaxDynamicSharedBytes",
    "CU_TENSOR_MAP_INTERLEAVE_NONE": "TensorMapInterleave::kNone",
    "CU_TENSOR_MAP_L2_PROMOTION_L2_128B": "TensorMapL2Promotion::k128Bytes",
    "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE": "TensorMapFill::kZeros",
}


@pytest.fixture
def include_folder():
    folder = pathfinder.find_nvidia_header_directory("cudart")
    for candidate in (folder, "/usr/local/cuda/include"):
        if candidate and Path(candidate, "cuda.h").exists():
            return candidate
    pytest.skip("no cuda.h")


def test_every_declaration_matches_cuda_h(include_folder, tmp_path):
    header = (CSRC / "cuda" / "driver.h").read_text()
    symbols = re.findall(r'(\w+)\{"(cu\w+)"\}', header)
    assert {name for _, name in symbols} == {name for name in vars(stand_in.Driver) if name.startswith("cu")}
    assert set(re.findall(r"\b(k[A-Z\d]\w+) =", header)) == {ours.split("::")[1] for ours in CONSTANTS.values()}

    lines = [PREAMBLE]
    for member, name in symbols:
        lines.append(f"static_assert(std::is_same_v<decltype(signature(Driver::{member})), decltype(&{name})>);")
        # cuda.h renames some functions with a macro, and the library's symbol of the bare name is then an older one.
        lines.append(f"static_assert(sizeof(EXPANDED({name})) == {len(name) + 1});")

    constants = [*CONSTANTS.items(), *((error.name, error.value) for error in stand_in.Error)]
    for dtype, number in DATA_TYPE_CODES.items():
        constants.append((f"CU_TENSOR_MAP_DATA_TYPE_{dtype.name.replace('bool', 'uint8').upper()}", number))
    for width, number in SWIZZLE_CODES.items():
        constants.append((f"CU_TENSOR_MAP_SWIZZLE_{width}B" if width else "CU_TENSOR_MAP_SWIZZLE_NONE", number))
    lines += [f"static_assert(int({theirs}) == int({ours}));" for theirs, ours in constants]

    (tmp_path / "check.cc").write_text("\n".join(lines))
    compile_cpp(tmp_path / "check.cc", "-fsyntax-only", "-I", CSRC, "-isystem", include_folder)
