#!/usr/bin/env bash
# S2D2 (arXiv 2603.25702) on SDAR-8B, set up as in phymhan/S2D2: its configurations A and B, beside
# `threshold` at the same block lengths and decoding at block size one.
set -euo pipefail
source "$(dirname "$0")/harness.bash"
dtype=float16 seed=42

model=JetLM/SDAR-8B-Chat
shared='"threshold": 0.85, "confidence_from": "sampling"'
threshold="\"decoding\": \"threshold\", $shared"
s2d2="\"decoding\": \"s2d2\", $shared, \"greedy_accept\": \"ratio\""
s2d2+=', "causal_cache": true, "causal_draft": true'
router_a='"router": "score", "score": "static", "cost": 1, "score_threshold": 0'
settings=(
  '{"decoding": "fixed", "block_length": 1}'
  "{$threshold, \"block_length\": 4}"
  "{$threshold, \"block_length\": 16}"
  "{$s2d2, \"block_length\": 4, $router_a}"
  "{$s2d2, \"block_length\": 16, \"router\": \"always\"}"
)
for keys in "${settings[@]}"; do
  for task in s2d2_gsm8k s2d2_mbpp s2d2_humaneval ifeval; do
    run $model "$keys" $task --apply_chat_template
  done
done
