// Address arithmetic for the kernel's arrays in global memory.
#pragma once

#include "ptx/warp.cuh"

// For use in decltype only.
template <class T>
T pointee_type(const T*);

// A pointer to one row of one head of Q, K, V, the output or one of their gradients. The strides carry the layout.
template <class Tensor>
DEVICE auto* row_pointer(const Tensor& tensor, int example, int head, int row) {
  return tensor.data + example * tensor.batch + head * tensor.head + row * tensor.row;
}

// The offset of one head's first element in a [batch, heads, length] array.
DEVICE int64 head_offset(const Parameters& p, int example, int head, int length = 1) {
  return (int64(example) * p.heads + head) * length;
}

// The batch index in K, and in V, that an example reads. Several examples may share their keys or values.
DEVICE int key_example(const Parameters& p, int example) {
  return Options::kSharedKey ? p.key_examples[example] : example;
}
DEVICE int value_example(const Parameters& p, int example) {
  return Options::kSharedValue ? p.value_examples[example] : example;
}
