"""Network architectures, and their application to a pytree of parameters."""
