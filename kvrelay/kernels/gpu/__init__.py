"""The Triton kernels and the functions that launch them. layers.py assembles them into a kernel set."""
