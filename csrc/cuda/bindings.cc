#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>

#include "cuda/launcher.h"

namespace jax_attn::cuda {
namespace {

namespace py = pybind11;
using Stage = XLA_FFI_Error* (Launcher::*)(XLA_FFI_CallFrame*);

// Never destroyed: XLA's threads may still be launching while the process exits.
Launcher& system_launcher() {
  static auto* launcher = new Launcher("libcuda.so.1");
  return *launcher;
}

template <Stage stage>
py::capsule handler() {
  XLA_FFI_Handler* function = [](XLA_FFI_CallFrame* frame) { return (system_launcher().*stage)(frame); };
  return py::capsule(reinterpret_cast<void*>(function));
}

template <Stage stage>
uintptr_t call_by_address(Launcher& launcher, uintptr_t frame) {
  py::gil_scoped_release unlocked;
  return reinterpret_cast<uintptr_t>((launcher.*stage)(reinterpret_cast<XLA_FFI_CallFrame*>(frame)));
}

}  // namespace

void bind(py::module_ module) {
  module.def(
      "handlers",
      [] {
        return py::dict(py::arg("prepare") = handler<&Launcher::prepare>(),
                        py::arg("execute") = handler<&Launcher::execute>());
      },
      "The stages of the launcher over the system's driver, for `jax.ffi.register_ffi_target`.");

  py::class_<Launcher>(module, "Launcher",
                       "A launcher over any driver library. Each stage takes the address of an XLA_FFI_CallFrame, and "
                       "returns that of an XLA_FFI_Error or 0.")
      .def(py::init<std::string>(), py::arg("driver_path"))
      .def("prepare", call_by_address<&Launcher::prepare>)
      .def("execute", call_by_address<&Launcher::execute>);
}

}  // namespace jax_attn::cuda
