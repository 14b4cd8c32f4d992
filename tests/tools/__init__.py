"""Tests of the commands, the benchmarks and the examples."""
