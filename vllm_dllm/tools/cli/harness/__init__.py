"""`vllm-dllm lm-eval`: lm-evaluation-harness, with a model type of ours."""
