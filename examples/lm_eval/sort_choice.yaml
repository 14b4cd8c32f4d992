# A local multiple-choice task. Run it from the repository's root.
task: sort_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/sort.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "{{prompt}}"
target_delimiter: ""
# The right answer, between one with its first two numbers swapped and one with its last two.
doc_to_choice: >-
  {% set n = answer[8:-1].split(", ") %}{{ [
  "Sorted: " ~ (n[1::-1] + n[2:]) | join(", ") ~ ".",
  answer,
  "Sorted: " ~ (n[:-2] + n[:-3:-1]) | join(", ") ~ "."] }}
doc_to_target: 1
metric_list:
  - metric: acc
