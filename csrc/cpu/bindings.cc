#include <pybind11/pybind11.h>

namespace jax_attn::cpu {

void bind(pybind11::module_) {}

}  // namespace jax_attn::cpu
