# run MODEL DECODING_JSON TASK SHOTS [GEN_KWARGS]: one cell of a table, by lm-evaluation-harness.
# HumanEval and MBPP execute the model's code on this machine. DRY_RUN=1 only prints.
run() {
  local model="{\"pretrained\": \"$1\", \"max_model_len\": 4096, \"max_num_batched_tokens\": 8192,"
  model+=" \"additional_config\": {\"decoding\": $2}}"
  local command=(
    lm_eval --model vllm --model_args "$model" --tasks "$3" --num_fewshot "$4" --batch_size auto
    --gen_kwargs "${5:-max_gen_toks=256,temperature=0}" --apply_chat_template
    --confirm_run_unsafe_code --output_path "results/$(basename "$0" .sh)"
  )
  if [ -n "${DRY_RUN:-}" ]; then echo "${command[@]@Q}"; else HF_ALLOW_CODE_EVAL=1 "${command[@]}"; fi
}

# GSM8K, MATH500, HumanEval and MBPP, with the shots of DiCo's run script.
four_tasks() {
  run "$1" "$2" gsm8k 4
  run "$1" "$2" minerva_math500 4
  run "$1" "$2" humaneval_instruct 0
  run "$1" "$2" mbpp_instruct 3
}
