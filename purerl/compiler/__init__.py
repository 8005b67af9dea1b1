"""`jit`, `vmap` and `scan` for pure functions of pytrees. Private torch names are used only here."""
