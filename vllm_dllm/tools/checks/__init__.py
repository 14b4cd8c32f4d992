"""Holds each fast path against its plain twin, for `vllm-dllm check` and for the tests."""
