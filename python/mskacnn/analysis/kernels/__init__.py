"""What the loops of `values` and `lines` are written with. They run as machine code, cached like the engine's.

A `@kernel` is a plain function that Python calls, and an `@inner` one is for kernels to call. Neither may allocate or
raise, and no index is checked. A loop becomes vector code if it counts from 0 over slices that were taken before it.
"""

from mskacnn.analysis.kernels.calling import (
    Doubles,
    Doubles2,
    Floats,
    Floats2,
    Floats3,
    Ints,
    inner,
    kernel,
    load,
    long_kernel,
)

__all__ = ["Doubles", "Doubles2", "Floats", "Floats2", "Floats3", "Ints", "inner", "kernel", "load", "long_kernel"]
