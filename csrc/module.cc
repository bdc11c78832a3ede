// The one extension module: `_native.cpu` holds the CPU kernels' handlers, `_native.cuda` the launcher.
#include <pybind11/pybind11.h>

namespace jax_attn::cpu {
void bind(pybind11::module_ module);
}
namespace jax_attn::cuda {
void bind(pybind11::module_ module);
}

PYBIND11_MODULE(_native, module) {
  module.attr("jaxlib_version") = JAXLIB_VERSION;
  jax_attn::cpu::bind(module.def_submodule("cpu"));
  jax_attn::cuda::bind(module.def_submodule("cuda"));
}
