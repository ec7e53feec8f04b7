// Instantiates the attention kernels for kernel_set.h.
#pragma once
#include "attention.h"
#include "gated_delta.h"
#include "latent_attention.h"

template <class T>
constexpr AttentionKernels kAttentionKernels = {store_state<T>, attend<T>, store_latent<T>, attend_latent<T>,
                                                gated_delta<T>};
