#!/usr/bin/env bash
# ASRD (arXiv 2606.16847) beside one token a step, `threshold`, WINO and Saber. We found no code by
# its authors, so the tasks are posed as for DiCo, and the figures need not match the paper's.
# It needs `uv pip install ./examples/baselines`.
set -euo pipefail
source "$(dirname "$0")/harness.bash"
dtype=bfloat16 seed=1234

canvas='"block_length": 32, "cache": "none"'
from_mask='"verify_from": "mask", "streak_from": "commit"' # our rule, not the paper's
for model in GSAI-ML/LLaDA-8B-Instruct Dream-org/Dream-v0-Instruct-7B; do
  dico_tasks $model "{\"decoding\": \"fixed\", \"order\": \"confidence\", $canvas}"
  dico_tasks $model "{\"decoding\": \"threshold\", \"threshold\": 0.8, $canvas}"
  dico_tasks $model "{\"decoding\": \"asrd\", \"threshold\": 0.8, \"window\": 2, $canvas}"
  dico_tasks $model "{\"decoding\": \"asrd\", \"threshold\": 0.8, $from_mask, $canvas}"
  dico_tasks $model "{\"decoding\": \"wino\", $canvas}"
  dico_tasks $model "{\"decoding\": \"saber\", $canvas}"
done
