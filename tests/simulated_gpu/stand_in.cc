// A library that poses as the NVIDIA driver to the launcher, and as XLA's GPU runtime around it. It decides nothing:
// every call goes on to Python, where driver.py and runtime.py answer it.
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

using DriverHook = int(const char* function, const uint64_t* arguments, size_t count);
using RuntimeHook = XLA_FFI_Error*(XLA_FFI_CallFrame* prepare, XLA_FFI_CallFrame* execute, Buffer* buffers,
                                   size_t count, int device, void** stream);

DriverHook* driver_hook;
RuntimeHook* runtime_hook;
XLA_FFI_Handler* real_handler;
XLA_FFI_Handler_Traits traits;
thread_local void* stream;

int forward(const char* function, auto... arguments) {
  const uint64_t words[] = {(uint64_t)arguments...};
  return driver_hook(function, words, sizeof...(arguments));
}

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

int cuDriverGetVersion(int* version) { return forward(__func__, version); }
int cuGetErrorName(int error, const char** text) { return forward(__func__, error, text); }
int cuGetErrorString(int error, const char** text) { return forward(__func__, error, text); }
int cuCtxGetCurrent(void** context) { return forward(__func__, context); }
int cuModuleLoadData(void** module, const void* image) { return forward(__func__, module, image); }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return forward(__func__, function, module, name);
}
int cuFuncSetAttribute(void* function, int attribute, int value) {
  return forward(__func__, function, attribute, value);
}
int cuMemsetD8Async(uint64_t address, unsigned char value, size_t count, void* stream) {
  return forward(__func__, address, value, count, stream);
}
int cuTensorMapEncodeTiled(void* map, int data_type, uint32_t rank, void* address, const uint64_t* dims,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* element_strides,
                           int interleave, int swizzle, int l2_promotion, int fill) {
  return forward(__func__, map, data_type, rank, address, dims, strides, box, element_strides, interleave, swizzle,
                 l2_promotion, fill);
}
int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments,
                   void** extra) {
  return forward(__func__, function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, arguments,
                 extra);
}

void connect_hooks(DriverHook* driver, RuntimeHook* runtime, XLA_FFI_Handler* handler) {
  driver_hook = driver;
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
