"""Compile the policies' programs with Inductor, the compiler of `torch.compile`."""
