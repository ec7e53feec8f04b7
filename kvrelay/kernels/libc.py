"""The C library's memory calls, for what Python's mmap cannot do: choose an address, or ask what is resident."""

import ctypes
from ctypes import c_int, c_long, c_size_t, c_void_p

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = c_long
libc.mmap.argtypes = (c_long, c_size_t, c_int, c_int, c_int, c_long)
libc.munmap.argtypes = (c_long, c_size_t)
libc.madvise.argtypes = (c_long, c_size_t, c_int)
libc.mincore.argtypes = (c_long, c_size_t, c_void_p)
