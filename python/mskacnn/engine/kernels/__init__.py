"""The numba source of the engine. It is imported only for compilation, on a miss in the machine-code cache.

Kernels take pointers and counts from the tables of `stages`. They allocate nothing and raise nothing, so that the
machine code runs without numba and without the GIL.
"""
