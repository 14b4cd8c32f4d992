#!/usr/bin/env bash
# DiCo (arXiv 2602.23792): 256 tokens as one block, greedy, no cache, the authors' options.
#
# The paper's figures for GSM8K on one RTX 4090, as accuracy and speed-up. They are not ours,
# and come from summaries of the paper.
#                      one token a step   threshold 0.95   DiCo
#   LLaDA-8B-Instruct  56.33              57.01, 2.3x      75.13, 3.4x
#   Dream-7B-Instruct  52.01              50.80, 2.1x      63.38, 3.9x
set -euo pipefail
source "$(dirname "$0")/harness.bash"

canvas='"block_length": 256, "cache": "none"'
for model in GSAI-ML/LLaDA-8B-Instruct Dream-org/Dream-v0-Instruct-7B; do
  four_tasks $model "{\"decoding\": \"fixed\", \"order\": \"confidence\", $canvas}"
  four_tasks $model "{\"decoding\": \"threshold\", \"threshold\": 0.95, $canvas}"
  four_tasks $model "{\"decoding\": \"dico\", $canvas}"
done
