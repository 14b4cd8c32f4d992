#!/usr/bin/env bash
# DiCo (arXiv 2602.23792) beside two of its baselines, set up as in the run scripts of
# JustTheice/DiCo: 256 tokens in blocks of 128, greedy, with no cache. BLOCK=256 makes it one block.
set -euo pipefail
source "$(dirname "$0")/harness.bash"
dtype=bfloat16 seed=1234

canvas="\"block_length\": ${BLOCK:-128}, \"cache\": \"none\""
for model in GSAI-ML/LLaDA-8B-Instruct Dream-org/Dream-v0-Instruct-7B; do
  dico_tasks $model "{\"decoding\": \"fixed\", \"order\": \"confidence\", $canvas}"
  dico_tasks $model "{\"decoding\": \"threshold\", \"threshold\": 0.95, $canvas}"
  dico_tasks $model "{\"decoding\": \"dico\", $canvas}"
done
