"""Process-wide settings of the garbage collector and the allocator, for the processes that mskacnn starts itself."""

import gc


def tune_memory_management() -> None:
    """Collect cycles seldom, and keep freed sample buffers. docs/measured/speed.md has the gain."""
    gc.set_threshold(100_000)  # imports and result rows make many objects, but no garbage
    bytes(30 << 20)  # once glibc has freed a block this large, it no longer maps fresh pages for each smaller one


def exempt_live_objects() -> None:
    """Keep later collections, such as those at exit, from traversing the objects that exist now."""
    gc.freeze()
