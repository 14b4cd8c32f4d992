#!/usr/bin/env bash
# S2D2 (arXiv 2603.25702) on SDAR: the paper's setting B, beside threshold decoding. The paper
# has IFEval where the other two have MATH500, and its own scripts for the first three tasks.
# The shots and the length are our choice.
#
# The paper's figures for SDAR-1.7B, as the mean over the four tasks. They are not ours, and
# come from its README and summaries.
#   accuracy: 52.9, against 48.4 for tuned threshold decoding
#   speed-up: 1.57x over that, and 4.7x over block size one
set -euo pipefail
source "$(dirname "$0")/harness.bash"

shared='"block_length": 16, "threshold": 0.85, "confidence_from": "sampling"'
s2d2='"router": "always", "causal_cache": true, "causal_draft": true, "greedy_accept": "ratio"'
sampled=max_gen_toks=512,do_sample=true,temperature=1
for model in JetLM/SDAR-1.7B-Chat JetLM/SDAR-8B-Chat; do
  for keys in "{\"decoding\": \"threshold\", $shared}" "{\"decoding\": \"s2d2\", $shared, $s2d2}"; do
    run $model "$keys" gsm8k 0 $sampled
    run $model "$keys" humaneval_instruct 0 $sampled
    run $model "$keys" mbpp_instruct 0 $sampled
    run $model "$keys" ifeval 0 max_gen_toks=512,temperature=0
  done
done
