# HumanEval as phymhan/S2D2 poses it in SDAR/eval_humaneval_sdar.py. The prompt's words are the authors'.
task: s2d2_humaneval
dataset_path: openai/openai_humaneval
unsafe_code: true
test_split: test
output_type: generate_until
num_fewshot: 0
description: "You are an expert Python programmer. Write a correct implementation. Return only
  Python code."
doc_to_text: "Complete the following Python function:\n{{prompt}}"
doc_to_target: canonical_solution
generation_kwargs:
  until: []
  max_gen_toks: 512
  do_sample: true
  temperature: 1.0
process_results: !function scoring.humaneval
metric_list:
  - metric: accuracy
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
