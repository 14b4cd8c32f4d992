"""The `vllm-dllm` command."""
