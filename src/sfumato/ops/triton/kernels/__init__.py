"""Triton kernels. Arguments in capitals are fixed when a kernel is compiled, and an absent tensor is None."""
