#!/usr/bin/env bash
# ASRD (arXiv 2606.16847). The window of 2 is the paper's. Its full text was not at hand, so the
# block length, the shots and ASRD's other options are our choice.
#
# The paper's figures, from its abstract and summaries. They are not ours.
#   accuracy: up to +6.4% (Dream-7B, MATH500) and +4.9% (LLaDA-8B, HumanEval)
#   speed-up: 2.5x to 7.2x (the largest on Dream-7B, MBPP, at length 512)
set -euo pipefail
source "$(dirname "$0")/harness.bash"

canvas='"block_length": 32, "cache": "none"'
for model in GSAI-ML/LLaDA-8B-Instruct Dream-org/Dream-v0-Instruct-7B; do
  four_tasks $model "{\"decoding\": \"fixed\", \"order\": \"confidence\", $canvas}"
  four_tasks $model "{\"decoding\": \"asrd\", \"window\": 2, $canvas}"
done
