"""The CPU's kernels. Numba compiles them for the machine that they run on, with no C++ compiler."""
