// Where things lie in the kernel's arrays.
#pragma once

#include "ptx/warp.cuh"

template <class T>
T element_of(const T*);

// Row `row` of one head of a query-like or key-like array, in either layout.
template <class Tensor>
DEVICE auto* row_of(const Tensor& tensor, int example, int head, int row) {
  return tensor.data + example * tensor.batch + head * tensor.head + row * tensor.row;
}

// Where one head's part of a [batch, heads, length] array begins.
DEVICE int64 head_start(const Parameters& p, int example, int head, int length = 1) {
  return (int64(example) * p.heads + head) * length;
}

// Which example of K, and of V, an example reads. Several may read one.
DEVICE int key_example(const Parameters& p, int example) {
  return Options::kSharedKey ? p.key_examples[example] : example;
}
DEVICE int value_example(const Parameters& p, int example) {
  return Options::kSharedValue ? p.value_examples[example] : example;
}
