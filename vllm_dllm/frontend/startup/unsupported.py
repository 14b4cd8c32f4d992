"""The features of vLLM that a diffusion model cannot use, each with its reason."""

from vllm.config import VllmConfig


def refuse_unsupported(config: VllmConfig, scheduler_cls: str, worker_cls: str) -> None:
    parallel, model = config.parallel_config, config.model_config
    context_parallel = (
        parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    )
    refusals = {
        "pipeline parallelism: a step's inputs need the last stage's state": (
            parallel.pipeline_parallel_size > 1
        ),
        "speculative decoding: use --decoding s2d2, which drafts for itself": (
            config.speculative_config
        ),
        "an async scheduling depth above 2: a window depends on the last pass but one": (
            config.scheduler_config.async_scheduling_depth > 2
        ),
        "context parallelism: a window's attention is not sharded": context_parallel > 1,
        "dual-batch overlap or --ubatch-size: it would split a window": parallel.use_ubatching,
        "elastic expert parallelism: all ranks must time their passes together, at the start": (
            parallel.enable_elastic_ep
        ),
        "fault tolerance: its recovery would keep the blocks of the pass that failed": (
            parallel.enable_fault_tolerance
        ),
        "batch-sharded sampling: every rank runs every policy": (
            parallel.enable_batch_sharded_sampling
        ),
        "KV transfer: a window rewrites keys in place": (
            config.kv_transfer_config or config.cache_config.kv_offloading_size
        ),
        "encoder transfer: there is no encoder": config.ec_transfer_config,
        "--enable-prefill-hold: it would take a window for a prefill": (
            config.scheduler_config.enable_prefill_hold
        ),
        "model sharing: weights from a peer would skip the audit of the checkpoint": (
            config.model_share_config or config.load_config.load_format == "model_share"
        ),
        "returning routed experts: a token is routed again in each pass": (
            config.aux_output_config.enabled
        ),
        "a logprobs mode other than raw_logprobs": model.logprobs_mode != "raw_logprobs",
        "--diffusion-config: use --decoding-config": config.diffusion_config,
        "logits processors: policies read logits in chunks": model.logits_processors,
        "masked token ids: use logit_bias": model.masked_token_ids,
        "watermarking: tokens are not drawn left to right": config.watermark_config,
        "--skip-tokenizer-init: the tokenizer says which ids may be drawn": (
            model.skip_tokenizer_init
        ),
        "another scheduler class": config.scheduler_config.scheduler_cls
        not in (None, scheduler_cls),
        "another worker class": parallel.worker_cls not in ("auto", worker_cls),
    }
    if refused := [feature for feature, asked in refusals.items() if asked]:
        raise ValueError(f"Diffusion models do not support {'; nor '.join(refused)}.")
