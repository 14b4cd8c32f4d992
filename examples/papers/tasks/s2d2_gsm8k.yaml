# GSM8K as phymhan/S2D2 poses it in SDAR/eval_gsm8k_sdar.py. The prompt's words are the authors'.
task: s2d2_gsm8k
dataset_path: openai/gsm8k
dataset_name: main
test_split: test
output_type: generate_until
num_fewshot: 0
doc_to_text: "Solve the following math problem concisely and clearly and put your final answer
  within \\boxed{}.\n\nQuestion: {{question}}"
doc_to_target: answer
generation_kwargs:
  until: []
  max_gen_toks: 256
  do_sample: true
  temperature: 1.0
process_results: !function scoring.gsm8k
metric_list:
  - metric: accuracy
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
