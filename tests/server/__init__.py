"""Tests of `vllm serve`, over HTTP."""
