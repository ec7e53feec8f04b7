// Instantiates the kernels over the primitives of the instruction set that includes this file.
#pragma once
#include "attention_set.h"
#include "linear.h"
#include "sample.h"

template <class T, class Product = VectorProduct>
constexpr KernelSet kKernels = {
    linear<T, Product>, common_bytes<T, Product>, kAttentionKernels<T>, pack<T>, weight_row<T>, sample};
