"""The native runner: Inductor writes the loops, and purerl builds, caches and calls them."""
