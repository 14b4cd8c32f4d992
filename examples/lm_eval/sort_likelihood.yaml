# A local log-likelihood task. `acc` is the share of answers that greedy decoding gives.
task: sort_likelihood
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/sort.jsonl
test_split: test
output_type: loglikelihood
doc_to_text: "{{prompt}}"
doc_to_target: "{{answer}}"
metric_list:
  - metric: perplexity
  - metric: acc
