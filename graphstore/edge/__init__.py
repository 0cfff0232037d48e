"""Edge devices: the arena that a runtime needs, and the kernels that an accelerator takes."""
