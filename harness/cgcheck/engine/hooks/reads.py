"""What cgcheck reads or calls inside vLLM without patching it.

Each table goes from a module or a class to its names, with the parameters that they must take.
"""

from collections.abc import Mapping

_GPU = "vllm.v1.worker.gpu"
OBSERVED: Mapping[str, str] = {
    f"{_GPU}.input_batch:InputBatch": "input_ids positions query_start_loc seq_lens "
    "dcp_local_seq_lens",
    f"{_GPU}.mm.encoder_runner:EncoderRunner": "inputs_embeds",
    f"{_GPU}.mm.rope:RopeState": "positions",
    f"{_GPU}.model_states.default:DefaultModelState": "rope_state",
    f"{_GPU}.model_states.interface:ModelState": "supports_mm_inputs encoder_runner",
    f"{_GPU}.spec_decode.speculator:DraftModelSpeculator": "attn_groups draft_attn_layer_names",
}
"""What the observer reads. Only some engines have each, so a new name could go unnoticed."""
CURRENT: Mapping[str, str] = {
    "vllm.config.compilation:CompilationConfig": "prefill_cudagraph_capture_token_sizes "
    "max_decode_cudagraph_capture_tokens decode_cudagraph_capture_request_sizes",
    "vllm.config:VllmConfig": "num_prefill_lookahead_tokens",
    "vllm.config.speculative:SpeculativeConfig": "speculator_config",
    "vllm.v1.core.sched.scheduler:Scheduler": "can_skip_drafts prefix_replay_tokens "
    "reset_connector_cache",
    f"{_GPU}.spec_decode.draft_logits:DraftLogitsCache": "values row_mapping",
    f"{_GPU}.spec_decode.speculator:DraftModelSpeculator": "draft_logits",
    "vllm.v1.kv_cache_interface:KVCacheGroup": "kv_cache_specs block_size dcp_sharded "
    "uses_slot_mapping prefix_cacheable max_allocated_blocks_per_request",
    f"{_GPU}.states:RequestState": "next_prefill_tokens",
    "vllm.v1.request:Request": "replay_start",
    f"{_GPU}.input_batch:InputBatch": "decode_graph_eligible",
    f"{_GPU}.model_runner:ExecuteModelState": "dp_sync_state num_spec_tokens_to_schedule",
    f"{_GPU}.model_runner:GPUModelRunner": "draft_context",
}
"""What cgcheck does without on an older release. A current one must have all of it."""
ONLY_IN_CURRENT = (
    ("vllm.v1.kv_cache_interface:KVCacheGroup", "kv_cache_specs"),
    (f"{_GPU}.model_runner:GPUModelRunner", "draft_context"),
)
"""Both came with vLLM 0.35. Either is enough, so that a new name for one is still an error."""
RERUN: Mapping[str, str] = {
    "vllm.v1.core.sched.output": "SchedulerOutput.scheduled_encoder_inputs",
    "vllm.forward_context": "set_forward_context(skip_compiled,slot_mapping,is_padding)",
    f"{_GPU}.block_table:BlockTables": "input_block_tables num_blocks slot_mappings",
    f"{_GPU}.cudagraph_utils:CudaGraphManager": "_capture_descs run_fullgraph run_pw_graph",
    f"{_GPU}.kv_connector:ActiveKVConnector": "kv_connector set_disabled _disabled",
    f"{_GPU}.model_runner:GPUModelRunner": "kernel_block_sizes intermediate_tensors pp_handler "
    "is_first_pp_rank is_last_pp_rank main_stream mm_registry get_supported_tasks",
    f"{_GPU}.spec_decode.speculator:DraftModelSpeculator": "compute_draft_logits "
    "sample_draft(hidden_states,idx_mapping,temperature,draft_step,draft_logits)",
}
"""What the reruns of a live worker read or call."""
DRIVEN: Mapping[str, str] = {
    "vllm.envs": "VLLM_ENABLE_V1_MULTIPROCESSING VLLM_USE_BREAKABLE_CUDAGRAPH VLLM_PLUGINS "
    "VLLM_BATCH_INVARIANT",
    "vllm.config": "set_current_vllm_config CUDAGraphMode.PIECEWISE CUDAGraphMode.FULL",
    "vllm.config.cache": "CacheDType",
    "vllm.engine.arg_utils:EngineArgs": "create_engine_config kv_cache_memory_bytes kernel_config "
    "attention_backend compilation_config speculative_config async_scheduling",
    "vllm.forward_context": "BatchDescriptor.num_tokens "
    "set_forward_context(num_tokens,cudagraph_runtime_mode,batch_descriptor,slot_mapping,is_padding)",
    "vllm.model_executor.layers.attention:Attention": "impl sliding_window kv_cache_dtype",
    "vllm.lora.request": "LoRARequest",
    "vllm.model_executor.layers.vocab_parallel_embedding": "ParallelLMHead VocabParallelEmbedding",
    "vllm.model_executor.model_loader": "BaseModelLoader register_model_loader get_model_loader",
    "vllm.model_executor.models.interfaces": "requires_raw_input_tokens",
    "vllm.multimodal.inputs": "MultiModalFeatureSpec MultiModalKwargsItem MultiModalFieldElem "
    "MultiModalBatchedField PlaceholderRange",
    "vllm.transformers_utils.config": "_CONFIG_REGISTRY get_config",
    "vllm.plugins": "load_general_plugins",
    "vllm.utils.flashinfer": "has_nvidia_artifactory can_use_trtllm_attention",
    "vllm.utils.torch_utils": "async_tensor_h2d",
    "vllm.v1.worker.utils:AttentionGroup": "backend layer_names kv_cache_spec metadata_builders",
    "vllm.v1.worker.workspace": "init_workspace_manager",
    "vllm.v1.attention.backend": "AttentionImplBase "
    "AttentionBackend.supports_compute_capability AttentionBackend.is_sparse "
    "AttentionBackend.supports_block_size AttentionBackend.supports_dtype "
    "AttentionBackend.validate_configuration "
    "AttentionMetadataBuilder.get_cudagraph_support AttentionCGSupport.NEVER "
    "AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE AttentionCGSupport.UNIFORM_BATCH "
    "AttentionCGSupport.ALWAYS",
    "vllm.v1.attention.backends.fa_utils": "get_flash_attn_version(head_size)",
    "vllm.v1.attention.backends.registry": "AttentionBackendEnum.is_overridden "
    "MambaAttentionBackendEnum.is_overridden",
    "vllm.v1.attention.selector:AttentionSelectorConfig": "use_mla has_sink has_sliding_window "
    "use_sparse use_mm_prefix use_batch_invariant",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "allocate_slots get_block_ids block_pool "
    "get_computed_blocks new_step_starts take_kv_cache_block_copies cache_blocks",
    "vllm.v1.core.sched.output": "NewRequestData.from_request SchedulerOutput.make_empty "
    "SchedulerOutput.new_block_ids_to_zero SchedulerOutput.kv_cache_block_copies "
    "SchedulerOutput.preempted_req_ids SchedulerOutput.num_spec_tokens_to_schedule",
    "vllm.v1.core.sched.scheduler:Scheduler": "_get_new_block_ids_to_zero kv_cache_manager "
    "num_spec_tokens num_lookahead_tokens dynamic_sd_lookup add_request schedule finish_requests",
    "vllm.v1.engine.core": "EngineCore.step_fn EngineCore.post_step "
    "EngineCore.batch_queue EngineCore.request_block_hasher",
    "vllm.v1.executor:Executor": "get_class execute_dummy_batch sample_tokens(non_block)",
    "vllm.v1.kv_cache_interface": "AttentionSpec.real_page_size_bytes MambaSpec KVQuantMode "
    "AttentionSpec.num_states get_kv_quant_mode",
    f"{_GPU}.attn_utils": "get_attn_cg_support",
    f"{_GPU}.cudagraph_utils": "BatchExecutionDescriptor.cg_mode "
    "BatchExecutionDescriptor.num_reqs BatchExecutionDescriptor.num_tokens has_compiled_submodule",
    f"{_GPU}.cudagraph_utils:CudaGraphManager": "graphs cudagraph_mode run_fullgraph run_pw_graph",
    f"{_GPU}.input_batch:InputBatch": "req_ids is_padding num_tokens num_tokens_after_padding "
    "num_scheduled_tokens",
    f"{_GPU}.model_runner:ExecuteModelState": "input_batch attn_metadata hidden_states "
    "aux_hidden_states slot_mappings_by_layer",
    f"{_GPU}.model_runner:GPUModelRunner": "speculator "
    "attn_groups cudagraph_manager execute_model_state kv_cache_config "
    "kv_caches lora_config model_state req_states uses_inputs_embeds vocab_size "
    "pcp_manager _dummy_run(uniform_decode,context_len)",
    f"{_GPU}.sample.output": "SamplerOutput",
    f"{_GPU}.states:RequestState": "req_id_to_index draft_tokens prefill_len "
    "num_computed_tokens_np",
}
"""What driving an engine reads or calls."""
