# UNBUILT: this file has not been through `docker build`. From the repository's root:
#   docker build -f examples/Dockerfile -t vllm-dllm .
# The tag must be the version of vLLM that pyproject.toml pins.
FROM vllm/vllm-openai:v0.36.0

# Two links in vllm_dllm/ point to the folders beside it.
COPY pyproject.toml setup.py README.md LICENSE /opt/vllm-dllm/
COPY model_executor /opt/vllm-dllm/model_executor
COPY scheduler /opt/vllm-dllm/scheduler
COPY vllm_dllm /opt/vllm-dllm/vllm_dllm
RUN uv pip install --system --no-cache /opt/vllm-dllm

# Beside the models and vLLM's compile cache, so that one volume keeps all three.
ENV NUMBA_CACHE_DIR=/root/.cache/numba
ENTRYPOINT ["vllm", "serve"]
