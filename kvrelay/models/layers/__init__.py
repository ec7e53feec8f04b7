"""The layers that families are composed from. A layout names a layer's tensors, and loads them into kernels."""
