#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/handlers.h"
#include "cpu/program.h"
#include "cpu/scatter.h"
#include "cpu/variants.h"

namespace jax_attn::cpu {

void bind(pybind11::module_ module) {
  module.attr("forward") = pybind11::capsule(reinterpret_cast<void*>(forward_handler));
  module.attr("tangent") = pybind11::capsule(reinterpret_cast<void*>(tangent_handler));
  module.attr("backward") = pybind11::capsule(reinterpret_cast<void*>(backward_handler));
  module.attr("ranking") = pybind11::capsule(reinterpret_cast<void*>(ranking_handler));
  module.attr("ranking_derivative") = pybind11::capsule(reinterpret_cast<void*>(ranking_derivative_handler));
  module.attr("scatter") = pybind11::capsule(reinterpret_cast<void*>(scatter_handler));
  module.attr("SHORT_QUERY") = Call::kShortQuery;
  module.attr("RESIDENT_BYTES") = Call::kResidentBytes;
  module.attr("TILE") = kTile;
  module.attr("OPERATIONS") = kOperationNames;
  module.attr("TILES") = kTileNames;
  module.attr("VARIANTS") = kVariantNames;
  module.def("is_tiny", pybind11::overload_cast<Index, Index, Index>(&Call::is_tiny));
  module.def("runnable_variants", runnable_variants);
  module.def("chosen_variant", [](bool fits_bfloat16, bool is_tiny, bool is_batch_invariant, int tuned_variant) {
    return choose_variant({fits_bfloat16, is_tiny, is_batch_invariant}, tuned_variant).name;
  });
  module.def("prefer_variant", prefer_variant);
  module.def("assume_amx", assume_amx);
  module.def("assume_threads", assume_threads);
}

}  // namespace jax_attn::cpu
