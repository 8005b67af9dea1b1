"""`jit`, `vmap` and `scan` for pure functions. It alone uses torch's private names."""
