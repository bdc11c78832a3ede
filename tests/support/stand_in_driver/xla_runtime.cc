// A handler for CPU devices that poses as XLA's GPU runtime to the launcher. It decides nothing: runtime.py does.
#include <cstddef>
#include <cstdint>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

struct Buffer {
  void** data;  // Python points this at its own "device" copy.
  size_t bytes;
  bool is_input;
};

using RuntimeHook = XLA_FFI_Error*(XLA_FFI_CallFrame* prepare, XLA_FFI_CallFrame* execute, Buffer* buffers,
                                   size_t count, int device, void** stream);

RuntimeHook* runtime_hook;
XLA_FFI_Handler* real_handler;
XLA_FFI_Handler_Traits traits;
thread_local void* stream;

size_t size_in_bytes(const XLA_FFI_Buffer& buffer) {
  size_t bytes = 1;
  switch (buffer.dtype) {
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64:
      bytes = 8;
      break;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32:
      bytes = 4;
      break;
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
      bytes = 2;
      break;
    default:
      break;
  }
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return bytes;
}

}  // namespace

extern "C" {

void connect_hooks(RuntimeHook* runtime, XLA_FFI_Handler* handler) {
  runtime_hook = runtime;
  real_handler = handler;
}

int traits_of_real_handler() { return traits; }

// A handler for XLA's CPU runtime. It makes the two call frames that the GPU runtime would: one for the prepare stage,
// and one for the execute stage, which has a stream.
XLA_FFI_Error* handle_on_cpu(XLA_FFI_CallFrame* frame) {
  if (frame->ctx == nullptr) {  // At registration, XLA asks for the handler's version and traits.
    XLA_FFI_Error* error = real_handler(frame);
    traits = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata->traits;
    return error;
  }

  XLA_FFI_DeviceOrdinal_Get_Args device{};
  device.struct_size = XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE;
  device.ctx = frame->ctx;
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_DeviceOrdinal_Get(&device)) return error;

  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* request) -> XLA_FFI_Error* {
    request->stream = stream;
    return nullptr;
  };

  const int64_t inputs = frame->args.size, count = inputs + frame->rets.size;
  std::vector<XLA_FFI_Buffer> copies(count);
  std::vector<void*> pointers;
  std::vector<Buffer> buffers;
  for (int64_t i = 0; i < count; ++i) {
    copies[i] = *static_cast<XLA_FFI_Buffer*>(i < inputs ? frame->args.args[i] : frame->rets.rets[i - inputs]);
    pointers.push_back(&copies[i]);
    buffers.push_back({&copies[i].data, size_in_bytes(copies[i]), i < inputs});
  }

  XLA_FFI_CallFrame prepare = *frame, execute = *frame;
  prepare.stage = XLA_FFI_ExecutionStage_PREPARE;
  execute.api = &api;
  execute.args.args = pointers.data();
  execute.rets.rets = pointers.data() + inputs;
  return runtime_hook(&prepare, &execute, buffers.data(), count, device.device_ordinal, &stream);
}

}  // extern "C"
