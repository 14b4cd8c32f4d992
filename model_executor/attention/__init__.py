"""The attention backend of diffusion models."""

ATTENTION_BACKEND = "vllm_dllm.model_executor.attention.backend.WindowAttentionBackend"
PLAIN_CACHE_DTYPES = ("auto", "float32", "bfloat16", "float16")
