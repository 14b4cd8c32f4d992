"""What `vllm-dllm tune` may try, how it searches, and what it keeps."""
