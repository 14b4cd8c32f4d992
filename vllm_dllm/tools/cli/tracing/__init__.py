"""What `vllm-dllm trace` makes of the engine's frames."""
