# MBPP as phymhan/S2D2 poses it in SDAR/eval_mbpp_sdar.py. The prompt's words are the authors'.
task: s2d2_mbpp
dataset_path: google-research-datasets/mbpp
dataset_name: full
unsafe_code: true
test_split: test
output_type: generate_until
num_fewshot: 0
description: "You are an expert Python programmer. Write only the function code, no explanations."
doc_to_text: "{{text}}\nYour code should pass these tests:\n{{test_list[:3] | join('\\n')}}"
doc_to_target: code
generation_kwargs:
  until: []
  max_gen_toks: 512
  do_sample: true
  temperature: 1.0
process_results: !function scoring.mbpp
metric_list:
  - metric: accuracy
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
