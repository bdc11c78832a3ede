#include <pybind11/pybind11.h>

namespace jax_attn::cuda {

void bind(pybind11::module_) {}

}  // namespace jax_attn::cuda
