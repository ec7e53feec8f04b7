// Instantiates the kernels over the primitives of the instruction set that includes this file.
#pragma once
#include "attention_set.h"
#include "linear.h"
#include "lora.h"
#include "residual.h"
#include "sample.h"

template <class T, class Product = VectorProduct>
constexpr KernelSet kKernels = {
    linear<T, Product>,
    common_bytes<T, Product>,
    linear_panels<T, Product>,
    kGroupRows,
    kLanes,
    sizeof(T),
    compute_updates<T>,
    update_bytes<T>,
    norm_rows<T>,
    sum_rows<T>,
    kAttentionKernels<T>,
    pack<T>,
    weight_row<T>,
    sample,
};
