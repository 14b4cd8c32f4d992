"""Every name of vLLM's that we override or patch.

A diffusion model's start, the tests and `scripts/port` all read this list. docs/porting.md says
what each entry relies on.
"""

from collections.abc import Mapping

Overrides = Mapping[str, str]
"""For each of our subclasses, every name that it means to take over from vLLM."""
Patches = Mapping[str, str]
"""For each name that we replace, the parameters that its patch takes by position, and after a `*`
those that it looks up by name."""

# These are checked while the config is built, and the next two tables in each worker.
ENGINE_OVERRIDES = {
    "frontend.startup.config_hook.DiffusionConfigHook": "verify_and_update_config",
    "frontend.server.metrics.DecodingMetrics": "record log_engine_initialized",
    "frontend.patches.registry._InspectedInProcess": "inspect_model_cls",
    "scheduler.scheduler.WindowScheduler": """add_request schedule get_request_counts
        set_pause_state get_num_unfinished_requests
        get_grammar_bitmask update_from_output _enqueue_waiting_request _next_waiting_queue
        _clip_prefill_chunk_end _update_after_schedule _preempt_request _free_request""",
    "scheduler.messages.DenoisedOutput": "",
}
WORKER_OVERRIDES = {
    "model_executor.worker.DiffusionWorker": """load_model compile_or_warm_up_model add_lora
        reload_weights start_weight_update _make_model_runner""",
    "model_executor.runner.DiffusionModelRunner": """initialize_kv_cache profile_run capture_model
        execute_model sample_tokens shutdown""",
    "model_executor.state.DiffusionModelState": """supports_prompt_embeds prepare_inputs
        prepare_dummy_inputs compute_sample_logits custom_sampler dummy_sampler_run""",
    "model_executor.reporting.output.StepInFlight": "get_output get_kv_connector_output",
    "model_executor.attention.backend.WindowAttentionImpl": "forward",
    "model_executor.attention.backend.WindowAttentionBackend": """get_name get_impl_cls
        get_builder_cls supported_dtypes supported_kv_cache_dtypes supported_kv_cache_layouts""",
    "model_executor.attention.interface.WindowAttentionBuilder": "",
    "model_executor.attention.cpu.CpuAttentionBuilder": "build",
    "model_executor.attention.gpu.GpuAttentionBuilder": """build requires_block_table_width
        _cudagraph_support""",
    "model_executor.models.causal.BlockDiffusionForCausalLM": "_init_model",
    "model_executor.models.llada.LLaDAModelLM": "hf_to_vllm_mapper",
    "model_executor.models.qwen.Qwen2Diffusion": "_init_model",
}
# Importing these classes would replace a GPU's layers too.
CPU_OVERRIDES = {
    "cpu.platform.StandardWheelCpuPlatform": """supported_dtypes simple_compile_backend
        import_kernels get_attn_backend_cls update_block_size_for_backend check_and_update_config
        apply_config_platform_defaults register_triton_kernel_overrides get_device_communicator_cls
        ray_device_key ray_noset_device_env_vars get_punica_wrapper""",
    "cpu.worker.CpuWorker": """init_device load_model reload_weights reset_weights apply_model
        compute_weight_checksums save_sharded_state start_weight_update finish_weight_update
        _make_model_runner""",
    "cpu.worker.CpuDiffusionWorker": "_make_model_runner",
    "cpu.worker.CpuDiffusionModelRunner": "warming_up_model",
    "cpu.communicator.UnevenCpuCommunicator": "all_gatherv reduce_scatterv",
    "cpu.lora.CpuPunicaWrapper": "update_metadata add_lora_linear",
    "cpu.experts.CpuExperts": "name forward_native process_weights_after_loading",
    "cpu.layers.CpuRMSNorm": "name forward_native",
    "cpu.layers.CpuSiluAndMul": "name forward_native",
    "cpu.layers.CpuRotaryEmbedding": "name forward_native",
}

ROUTING = "lora_request trace_headers priority data_parallel_rank session_id kv_hints".split()
"""What a route gives `generate`, and an early admission passes on to `process_inputs`."""

_ARGUMENTS, _API = "vllm.engine.arg_utils:EngineArgs", "vllm.entrypoints"
_TOKENS = f"{_API}.scale_out.token_in_token_out"
# By the module of frontend/patches that applies them, in that order.
PATCHES: dict[str, Patches] = {
    "registry": {
        "vllm.transformers_utils.config:_CONFIG_REGISTRY": "",
        "vllm.model_executor.models.registry:_LazyRegisteredModel": "module_name class_name",
        "vllm.model_executor.models.registry:_ModelInfo": "",
    },
    "arguments": {
        f"{_ARGUMENTS}.add_cli_args": "parser",
        f"{_ARGUMENTS}.from_cli_args": "args",
        f"{_API}.common.startup:redact_sensitive_args": "args",
        f"{_ARGUMENTS}.create_model_config": "self",
        f"{_ARGUMENTS}.create_engine_config": "self",
        f"{_ARGUMENTS}._set_default_max_num_seqs_and_batched_tokens_args": (
            "self usage_context model_config"
        ),
    },
    "requests": {
        "vllm.v1.engine.input_processor:InputProcessor.process_inputs": (
            f"self request_id prompt params supported_tasks * {' '.join(ROUTING)}"
        ),
        "vllm.v1.engine.async_llm:AsyncLLM.generate": (
            f"self prompt sampling_params request_id * {' '.join(ROUTING)}"
        ),
        "vllm.v1.engine.llm_engine:LLMEngine.add_request": "self * lora_request",
        f"{_API}.generate.beam_search.offline:BeamSearchOfflineMixin.beam_search": "self",
    },
    "texts": {
        "vllm.renderers.hf:safe_apply_chat_template": "model_config tokenizer conversation",
        "vllm.renderers.base:BaseRenderer.get_mm_processor": "self",
        "vllm.renderers.chat_utils.item_tracker:BaseMultiModalItemTracker._validate_add": (
            "self modality"
        ),
        "vllm.v1.engine.detokenizer:IncrementalDetokenizer.from_new_request": "tokenizer request",
    },
    "metrics": {"vllm.v1.metrics.loggers:StatLoggerManager.__init__": "self vllm_config"},
    "reports": {
        "vllm.v1.engine.output_processor:RequestState.make_request_output": (
            "self new_token_ids pooling_output finish_reason stop_reason kv_transfer_params"
        ),
    },
    "weights": {"vllm.v1.engine.core:EngineCore.collective_rpc": "self method"},
    "server": {f"{_API}.openai.models.serving:OpenAIModelRegistry.__init__": "self"},
    "routes": {"vllm.plugins:load_endpoint_plugins": ""},
}
# Only the server of a diffusion model applies these.
ROUTE_PATCHES = {
    f"{_API}.serve.engine.serving:BaseServing._check_model": "self request",
    f"{_API}.serve.engine.protocol:OpenAIBaseModel.__init__": "self",
    f"{_API}.generate.base.serving:GenerateBaseServing._with_kv_transfer_rejection_cleanup": (
        "self awaitable"
    ),
    f"{_API}.openai.models.serving:OpenAIServingModels.load_lora_adapter": "self",
    f"{_API}.openai.responses.serving:OpenAIServingResponses._generate_with_builtin_tools": (
        "self * engine_input sampling_params"
    ),
    f"{_TOKENS}.protocol:GenerateStreamResponseBase.model_dump_json": "self",
    f"{_TOKENS}.serving:ServingTokens.serve_tokens": "self",
    "vllm.v1.engine.async_llm:AsyncLLM.shutdown": "self timeout",
}
# A model applies its own while it is built.
MODEL_PATCHES = {
    "vllm.model_executor.models.modernbert:EncoderOnlyAttention": "num_heads head_size scale",
    "vllm.model_executor.models.gemma4:Attention": "num_heads head_size scale",
}
CPU_PATCHES = {
    "vllm.model_executor.layers.utils:check_cpu_sgl_kernel": "",
    "vllm.v1.sample.ops.topk_topp_sampler:HAS_TRITON": "",
    "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p_cpu": "logits k p",
    "vllm.v1.worker.gpu.buffer_utils:_apply_write_kernel": "",
    "vllm.v1.worker.gpu.input_batch:_prepare_prefill_inputs_kernel": "",
    "vllm.v1.worker.gpu.input_batch:_prepare_pos_seq_lens_kernel": "",
    "vllm.v1.worker.gpu.input_batch:_combine_sampled_and_draft_tokens_kernel": "",
    "vllm.v1.worker.gpu.input_batch:_post_update_kernel": "",
    "vllm.v1.worker.gpu.block_table:_gather_block_tables_kernel": "",
    "vllm.v1.worker.gpu.block_table:_compute_slot_mappings_kernel": "",
}

ALL_OVERRIDES = ENGINE_OVERRIDES | WORKER_OVERRIDES | CPU_OVERRIDES
PLUGIN_PATCHES = {name: read for each in PATCHES.values() for name, read in each.items()}
ALL_PATCHES = PLUGIN_PATCHES | ROUTE_PATCHES | MODEL_PATCHES | CPU_PATCHES
