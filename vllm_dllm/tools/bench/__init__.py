"""`vllm-dllm bench`: this engine beside other ways to run the same weights."""
