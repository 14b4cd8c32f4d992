# A local generative task for lm-evaluation-harness. Run it from the repository's root.
task: sort
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/sort.jsonl
test_split: test
output_type: generate_until
doc_to_text: "{{prompt}}"
doc_to_target: "{{answer}}"
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 64
  temperature: 0
metric_list:
  - metric: exact_match
