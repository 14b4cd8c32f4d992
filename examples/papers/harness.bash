# What the papers' scripts share. docs/tools.md says where each choice comes from.
# HumanEval and MBPP execute the model's code on this machine. DRY_RUN=1 only prints the commands.

# run MODEL DECODING_JSON TASK [FLAG...]: one cell of a table, by lm-evaluation-harness.
run() {
  local model="{\"pretrained\": \"$1\", \"dtype\": \"$dtype\", \"seed\": $seed,"
  model+=" \"max_model_len\": 4096, \"max_num_batched_tokens\": 8192,"
  model+=" \"additional_config\": {\"decoding\": $2}}"
  local command=(
    lm_eval --model vllm --model_args "$model" --batch_size auto --tasks "$3" "${@:4}"
    --include_path "$(dirname "$0")/tasks" --confirm_run_unsafe_code
    --log_samples --output_path "results/$(basename "$0" .sh)"
  )
  if [ -n "${DRY_RUN:-}" ]; then echo "${command[@]@Q}"; else HF_ALLOW_CODE_EVAL=1 "${command[@]}"; fi
}

# dico_tasks MODEL DECODING_JSON: the four tasks as DiCo's authors pose them. All shots go into
# one user turn, and HumanEval is plain text to continue, even for a chat model.
dico_tasks() {
  local greedy=(--gen_kwargs max_gen_toks=256,temperature=0)
  local chat=(--apply_chat_template --fewshot_as_multiturn false)
  run "$1" "$2" gsm8k --num_fewshot 4 "${greedy[@]}" "${chat[@]}"
  run "$1" "$2" minerva_math500 --num_fewshot 4 "${greedy[@]}" "${chat[@]}"
  run "$1" "$2" mbpp --num_fewshot 3 "${greedy[@]}" "${chat[@]}"
  run "$1" "$2" humaneval --num_fewshot 0 "${greedy[@]}"
}
