// Instantiates the attention kernels for kernel_set.h.
#pragma once
#include "attention.h"

template <class T>
constexpr AttentionKernels kAttentionKernels = {store_state<T>, attend<T>};
