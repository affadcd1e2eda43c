"""The one table of all that cgcheck patches in vLLM and its libraries, with the reason for each."""

from cgcheck.engine.hooks.hook import Hook

_GPU, _WORKER = "vllm.v1.worker.gpu", "vllm.v1.worker.gpu_worker"
_RUNNER_MODULE = f"{_GPU}.model_runner"
_RUNNER = f"{_RUNNER_MODULE}:GPUModelRunner"
_STATE = f"{_GPU}.model_states.interface:ModelState"
_DRAFTER = f"{_GPU}.spec_decode.speculator:DraftModelSpeculator"
_LAUNCHER = "vllm.v1.executor.uniproc_executor"
_EXECUTOR = f"{_LAUNCHER}:ExecutorWithExternalLauncher"
_COMMUNICATORS = "vllm.distributed.device_communicators"
_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1"
_INTERPRETER = "triton.runtime.interpreter"
_EXPERTS = "vllm.model_executor.layers.fused_moe:UnquantizedFusedMoEMethod"

# What the observer attaches. None of these changes a result.
CUDA_GRAPH = Hook(
    "torch.cuda:CUDAGraph",
    "Every kind of graph is captured and replayed through this class.",
    "observing",
)
DISPATCH = Hook(
    f"{_RUNNER_MODULE}:dispatch_cg_and_sync_dp(need_eager,uniform_token_count)",
    "It gives a pass's mode and padding. Eager repeats and forced modes narrow its choice.",
    "observing",
)
SLOT_MAPPINGS = Hook(
    f"{_RUNNER_MODULE}:build_slot_mappings_by_layer",
    "The KV cache is written through these, which reach a layer beside its metadata.",
    "observing",
)
CAPTURE_SLOT_MAPPINGS = Hook(
    f"{_GPU}.cudagraph_utils:build_slot_mappings_by_layer", "The same, in a capture.", "observing"
)
PREPARE_ATTN = Hook(
    f"{_STATE}.prepare_attn(input_batch,cudagraph_mode,block_tables,slot_mappings,attn_groups)",
    "Captures and steps both build their metadata here.",
    "observing",
)
DRAFTER_METADATA = Hook(
    f"{_DRAFTER}._build_attn_metadata", "A drafter with a model builds metadata of its own."
)
DRAFTER_CAPTURE_METADATA = Hook(
    f"{_GPU}.attn_utils:build_attn_metadata",
    "Some drafters build the metadata of their captures apart from that of their steps.",
    "observing",
)
LOAD_MODEL = Hook(
    f"{_RUNNER}.load_model", "After it the models exist, and are not yet compiled.", "observing"
)
CAPTURE_MODEL = Hook(
    f"{_RUNNER}.capture_model",
    "It tells a failed capture from other failures of the start.",
    "observing",
)
CAPTURE_ALL = Hook(
    f"{_GPU}.cudagraph_utils:CudaGraphManager.capture",
    "Its graphs are the model's or its drafter's. Emulation runs the kernels of only some.",
    "observing",
)
EXECUTE_MODEL = Hook(
    f"{_RUNNER}.execute_model", "After it a step's forward has been launched.", "observing"
)
SAMPLE = Hook(
    f"{_RUNNER}.sample",
    "It gets a step's hidden states. A driven engine takes the scenario's tokens there.",
    "observing",
)
CREATE_BUILDERS = Hook(
    "vllm.v1.worker.utils:AttentionGroup.create_metadata_builders",
    "The search for a failure's cause makes new builders with the same arguments.",
    "driving",
)
INIT_KV_CACHE = Hook(
    f"{_RUNNER_MODULE}:init_kv_cache",
    "It gives each layer's KV cache, for the audit of writes.",
    "driving",
)

# What `cgcheck watch` adds in a live worker.
INIT_DEVICE = Hook(
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
    "vLLM loads plugins in its frontend too, and only a worker gets here.",
)
WARM_UP = Hook(f"{_WORKER}:Worker.compile_or_warm_up_model", "After it the worker serves.")
SHUTDOWN = Hook(
    f"{_WORKER}:Worker.shutdown", "The last steps are saved before the worker frees everything."
)
EMPTY_CACHE = Hook(
    "torch.cuda:empty_cache",
    "A replay that reads unmapped memory kills the worker, before any later look.",
)
POOL = Hook(f"{_RUNNER}.pool", "A pooling model's hidden states go here, and not to a sampler.")
PRE_FORWARD = Hook(
    f"{_GPU}.kv_connector:KVConnector.pre_forward",
    "It is the last call before a forward, in every mode and on every pipeline stage.",
)
DUMMY_EMBEDDINGS = Hook(
    f"{_STATE}.dummy_inputs_embeds",
    "In a dummy run, a multimodal model reads these in place of tokens.",
    "if present",
)

# What starts an engine cheaply, and drives it.
INITIALIZE_KV_CACHE = Hook(
    f"{_RUNNER}.initialize_kv_cache",
    "Before it the runner is taken over. After it each layer's backend is known.",
    "driving",
)
PLAN_KV_CACHE = Hook(
    "vllm.v1.engine.core:plan_kv_cache",
    "The cache is sized in blocks, and only here are its groups and their block sizes known.",
    "if present",
)
MEASURE_KV_CACHE = Hook(
    f"{_WORKER}:measure_kv_cache_blocks",
    "An extensible cache would be sized from the free memory, which other engines change.",
    "if present",
)
KERNEL_WARM_UP = Hook(
    f"{_WORKER}:warmup_kernels",
    "It builds the sampler's kernels. No option turns it off for an extensible cache.",
    "if present",
)
SIZING_WARM_UP = Hook(
    f"{_WORKER}:run_kv_cache_sizing_warmup",
    "Its steps only measure memory, for a size that cgcheck sets.",
    "if present",
)
DUMMY_SAMPLER = Hook(
    f"{_RUNNER}._dummy_sampler_run",
    "Nothing is sampled, and its kernels are slow to compile and crash Triton's interpreter.",
    "driving",
)
SAMPLE_TOKENS = Hook(
    f"{_RUNNER}.sample_tokens", "Under vLLM's scheduler, the drafter has run after it."
)
SAMPLE_DRAFT = Hook(
    f"{_DRAFTER}.sample_draft",
    "The drafter's hidden states are kept, and it gets the scenario's draft tokens.",
)
PARALLEL_DRAFTS = Hook(
    f"{_GPU}.spec_decode.dflash.speculator:DFlashSpeculator._run_model",
    "A parallel drafter's hidden states are kept here, since its inputs are masks.",
)
PROPOSE = Hook(f"{_DRAFTER}.propose", "A proposal is remembered, to be repeated under poison.")
DRAFT_BUDGET = Hook(
    f"{_GPU}.spec_decode.adaptive_verification:AdaptiveVerificationManager.get_num_tokens",
    "Adaptive verification must admit exactly the scenario's draft tokens.",
)
PREPARE_INPUTS = Hook(
    f"{_STATE}.prepare_inputs",
    "The model's inputs are the last thing that a step prepares, so reruns start from here.",
    "driving",
)
PREPARE_EMBEDDINGS = Hook(
    f"{_STATE}.prepare_inputs_embeds",
    "A multimodal model reads these in place of tokens.",
    "driving",
)
ENCODER_BUDGET = Hook(
    "vllm.v1.core.sched.scheduler:MultiModalBudget",
    "vLLM would size the encoder's cache with the model's processor, which needs its files.",
    "driving",
)
ENCODER = Hook(
    f"{_GPU}.mm.encoder_runner:EncoderRunner.execute_mm_encoder",
    "Images and audio become drawn embeddings. A tower that runs has graphs of its own.",
    "driving",
)
VIDEO_FRAMES = Hook(
    "vllm.model_executor.models.interfaces:SupportsEncoderCudaGraph.get_max_frames_per_video",
    "A tower's graphs take no video here, and vLLM would load a processor to size them for one.",
)
CONNECTOR_LOAD = Hook(
    f"{_CONNECTOR}.update_state_after_alloc(request,blocks,num_external_tokens)",
    "It says which blocks a KV connector may write, for the audit.",
)
CONNECTOR_RESULTS = Hook(
    f"{_CONNECTOR}.get_finished",
    "Transfers end within their step, or their timing would give each pass other batches.",
)
CONNECTOR_POLLS = Hook(f"{_GPU}.kv_connector:ActiveKVConnector._polls", "The same.", "if present")
CONNECTOR_REPORT = Hook(
    f"{_CONNECTOR}.build_connector_worker_meta",
    "Under the external launcher, each rank's scheduler would hear only its own worker.",
)
DISABLE_CONNECTOR = Hook(
    f"{_GPU}.kv_connector:ActiveKVConnector.set_disabled",
    "A dummy run turns the connector on, and it must stay off in cgcheck's own batches.",
)
FREE_MEMORY = Hook(
    "torch.accelerator:get_memory_info",
    "A sleep asserts that free memory grows, which other engines on the GPU upset.",
)
GC_FREEZE = Hook(
    "gc:freeze", "vLLM thaws the heap twice as it starts, and then copies the launcher's pages."
)
GC_UNFREEZE = Hook("gc:unfreeze", "The same.")
SMALL_ROUTER_LIMIT = Hook(
    "vllm.model_executor.layers.fused_moe.router.gate_linear:GateLinear.LL_BF16_MAX_TOKENS",
    "For each batch of up to 16 tokens, a router would compile a kernel that no cache keeps.",
    "if present",
)
SMALL_ROUTER_WARM_UP = Hook(
    "vllm.model_executor.warmup.kernel_warmup:_warmup_ll_bf16_router_gemm",
    "The same, in the warm-up.",
    "if present",
)
MIXER_SPLITS = Hook(
    "vllm.model_executor.kernels.mhc.warmup:compute_num_split",
    "DeepSeek V4's mixer of residual streams would build two kernels for each number of splits.",
    "if present",
)
TRITON_COMPILE = Hook(
    "triton.compiler:compile",
    "Each Triton kernel is built once. Other engines wait for that build.",
)
TRITON_LAUNCHER = Hook(
    "triton.backends.nvidia.driver:compile_module_from_src",
    "The same for the launcher that each signature gets from the C compiler, up to Triton 3.6.",
    "if present",
)

# What reruns and the search for a cause attach for a moment.
EMPTY = Hook(
    "torch:empty", "Uninitialised memory gets poison. A dispatch mode would disturb compiled code."
)
EMPTY_LIKE = Hook("torch:empty_like", "The same.")
EMPTY_STRIDED = Hook("torch:empty_strided", "The same.")
NEW_EMPTY = Hook("torch:Tensor.new_empty", "The same.")
RECOMPILE_LIMIT = Hook(
    "torch._dynamo.convert_frame:exceeds_recompile_limit(cache_size,compile_id)",
    "What only eager repeats compile must not count against a function's limit.",
    "driving",
)
DO_NOT_COMPILE = Hook(
    "torch.nn:Module.do_not_compile",
    "A layer's output can be read only in a forward that is not compiled.",
    "if present",
)
GRAPH_MODE = Hook(
    "vllm.config:CompilationConfig.cudagraph_mode",
    "New builders must see the mode that the engine's own were made under.",
)

# What lets ranks run under the external launcher, and share a GPU.
FILE_STORE = Hook(
    f"{_LAUNCHER}:get_file_store_init_method",
    "vLLM's own file would outlive a kill.",
    "if present",
)
RENDEZVOUS = Hook(
    f"{_EXECUTOR}._distributed_args",
    "A port would be open on every interface.",
)
UNSUPPORTED_FEATURES = Hook(
    "vllm.config:VllmConfig._get_model_runner_unsupported_features",
    "vLLM refuses pipeline stages here, as only the last samples. cgcheck gives all the tokens.",
)
CACHE_LAYERS = Hook(
    f"{_EXECUTOR}.get_kv_cache_layer_configs",
    "The KV cache is planned from the layers of all pipeline stages, and this asks one.",
)
CACHE_MEMORY = Hook(f"{_EXECUTOR}.determine_available_memory", "The same for their memory.")
CACHE_PLANS = Hook(f"{_EXECUTOR}.initialize_from_config", "Each stage must get its own plan.")
MESSAGE_QUEUE = Hook(
    f"{_COMMUNICATORS}.shm_broadcast:MessageQueue.create_from_process_group",
    "Only another launcher sends through these, and a kill would leave their shared memory.",
)
SAME_NODE = Hook(
    f"{_COMMUNICATORS}.nvlink_fabric:in_the_same_node_as",
    "Models assume symmetric memory within a machine, and PyTorch refuses it on one GPU.",
)
CROSS_NODE = Hook(f"{_COMMUNICATORS}.nvlink_fabric:has_cross_node_nvlink", "The same.")
FUSED_ALL_REDUCE = Hook(
    f"{_COMMUNICATORS}.flashinfer_all_reduce:_create_workspace",
    "DeepSeek V3.2 asks for it whatever the options say, and it takes minutes to build.",
)

# What models, the survey and a serve line need.
KERNEL_PACKAGES = Hook(
    "transformers.integrations:use_kernel_func_from_hub_with_fallback",
    "Transformers prefers fla, mamba_ssm and causal_conv1d, whose faults vLLM's kernels share.",
    "if present",
)
MAMBA_SCAN = Hook(
    "transformers.models.mamba2.modeling_mamba2:mamba2_chunk_scan",
    "The reference scans a long context in slices, to save memory.",
    "if present",
)
ABSENT_ENCODERS = Hook(
    "vllm.model_executor.models.utils:no_init_weights",
    "vLLM builds an encoder that is turned off on the meta device, where Qwen3-Omni's raises.",
    "driving",
)
MEDIA_LIMITS = Hook(
    "vllm.model_executor.models.transformers.multimodal"
    ":MultiModalProcessingInfo.get_supported_mm_limits",
    "vLLM's Transformers backend would load a processor to learn which media to turn off.",
)
INSPECT_MODEL = Hook(
    "vllm.model_executor.models.registry:_LazyRegisteredModel.inspect_model_cls",
    "vLLM would inspect each model's and drafter's class in a new interpreter, for half a minute.",
    "if present",
)
CONFIG_RETRY = Hook(
    "vllm.transformers_utils.config:with_retry",
    "vLLM waits two seconds and reads a config again, though a local one stays as invalid.",
    "if present",
)
SELECTOR = Hook(
    "vllm.v1.attention.selector:_cached_get_attn_backend",
    "It shows which layers ask for a backend, and which dictate their own.",
    "driving",
)
SUPPORTS_COMBINATION = Hook(
    "vllm.v1.attention.backend:AttentionBackend.supports_combination",
    "Without it, a backend shows whether only its installation is at fault.",
    "driving",
)
PLATFORM_CAPABILITY = Hook(
    "vllm.platforms.interface:Platform.get_device_capability",
    "A backend is asked whether it would take another generation of GPU.",
)
TORCH_CAPABILITY = Hook(
    "torch.cuda:get_device_capability",
    "Backends ask for it on import, which would start CUDA before a fork.",
)
TOTAL_MEMORY = Hook(
    "vllm.platforms.interface:Platform.get_device_total_memory",
    "Each config asks for it. Where NVML cannot say, vLLM starts a process each time.",
)
PARSER_ERROR = Hook(
    "vllm.utils.argparse_utils:FlexibleArgumentParser.error",
    "It would print the whole usage and exit.",
)

# What only older releases of vLLM need.
KV_CACHE_CONFIGS = Hook(
    "vllm.v1.engine.core:get_kv_cache_configs",
    "Up to 0.35, this is the name of PLAN_KV_CACHE.",
    "if present",
)
KV_CACHE_GROUPS = Hook(
    "vllm.v1.core.kv_cache_utils:get_kv_cache_groups",
    "Before 0.33, only here are the cache groups and their block sizes known.",
    "if present",
)
UNSUPPORTED_BY_V2 = Hook(
    "vllm.config:VllmConfig._get_v2_model_runner_unsupported_features",
    "Before 0.32, the runner refuses n-gram drafts. Scenarios bring their own draft tokens.",
    "if present",
)
INIT_SPECULATOR = Hook(
    f"{_RUNNER_MODULE}:init_speculator",
    "Before 0.32, the runner has no proposer without a model.",
    "if present",
)

# What emulation needs of Triton's interpreter.
INTERPRETER_TENSOR = Hook(
    f"{_INTERPRETER}:_patch_lang_tensor",
    "It calls int() on arrays of one element, which NumPy 2.4 refuses.",
)
INTERPRETER_LANGUAGE = Hook(
    f"{_INTERPRETER}:_patch_lang",
    "It runs at every call of a device function, which takes most of the interpreter's time.",
)
INTERPRETER_LAUNCH = Hook(
    f"{_INTERPRETER}:GridExecutor.__call__",
    "A launch gets room on the stack, and most warm-ups skip theirs.",
)
INTERPRETER_OPTIONS = Hook(
    f"{_INTERPRETER}:interpreter_builder.options",
    "Overflow checks take a third of its time, and assert nothing outside its debug mode.",
)
INTERPRETER_MIN_MAX = Hook(
    f"{_INTERPRETER}:ReduceOps.min_max",
    "Its argmax raises on a row of NaN, such as a padding row, where a GPU gives some index.",
)
NUMPY_TYPE = Hook(
    f"{_INTERPRETER}:_get_np_dtype", "It builds its table of types anew for nearly every operation."
)
BLOCK_TYPE = Hook(
    "triton.language.core:block_type.__init__",
    "Each operation describes its result anew, and a description never changes.",
)
TRITON_TENSOR = Hook("triton.language.core:tensor.__init__", "The same.")
PROGRAM = Hook(
    f"{_INTERPRETER}:InterpreterBuilder.set_grid_idx",
    "A long kernel shows progress, and is not taken for a hang.",
)
TRITON_RUN = Hook(
    f"{_INTERPRETER}:InterpretedFunction.run",
    "During a capture a kernel does not run, and its grid and scalars are frozen.",
)
INLINE_ASSEMBLY = Hook(
    f"{_INTERPRETER}:InterpreterBuilder.create_inline_asm",
    "It cannot be emulated, which is no fault of the backend.",
)
EXTERNAL_FUNCTION = Hook(
    f"{_INTERPRETER}:InterpreterBuilder.create_extern_elementwise", "The same."
)

# What emulation needs of PyTorch and vLLM.
CUDA_CAPTURE = Hook("torch.cuda:graph", "A tape takes the place of each graph.")
IS_CAPTURING = Hook("torch.cuda:is_current_stream_capturing", "The same.")
DEVICE_INDEX = Hook("torch.accelerator:device_index", "There is no device to choose.")
TO_LIST = Hook(
    "torch:Tensor.tolist", "On the CPU it reaches no ATen op, and on a GPU it breaks a capture."
)
TO_NUMPY = Hook("torch:Tensor.numpy", "The same.")
TO_CPU = Hook("torch:Tensor.cpu", "The same.")
PLATFORM = Hook(
    "vllm.platforms:_current_platform",
    "The emulated platform has CUDA's backends and the CPU's devices.",
)
PIN_MEMORY = Hook(
    "vllm.utils.torch_utils:PIN_MEMORY",
    "In older releases, the import of the platform has already settled this.",
    "if present",
)
DP_METADATA = Hook(
    "vllm.forward_context:DPMetadata.make",
    "The ranks' token counts are a host tensor that NumPy never sees.",
)
LORA_METADATA = Hook(
    "vllm.lora.ops.triton_ops:LoRAKernelMeta.make", "So are the flags of LoRA's kernels."
)
PROFILE_RUN = Hook(f"{_RUNNER}.profile_run", "Nothing reads its rows, so its kernels are skipped.")
GPU_WARM_UP = Hook(f"{_WORKER}:kernel_warmup", "It tunes compiled GPU kernels.", "if present")
OFFLOAD_RUNTIME = Hook(
    "vllm.v1.kv_offload.cpu.platforms.factory:DeviceRuntimeFactory.get_runtime",
    "The offloading connector copies its blocks with CUDA.",
)
EXPERTS = Hook(f"{_EXPERTS}.apply", "vLLM leaves the kernels of experts to the platform.")
MONOLITHIC_EXPERTS = Hook(
    f"{_EXPERTS}.is_monolithic", "Without it, vLLM's own routers choose the experts."
)
EXPERT_PLACES = Hook(
    "vllm.model_executor.layers.fused_moe.router.base_router:eplb_map_to_physical_and_record",
    "Off a GPU, vLLM defines a stub in place of the Triton kernel that finds a moved expert.",
)
EVENT = Hook("torch:Event", "vLLM logs how long experts took to move, which the CPU's cannot say.")
TOP_K_SOFTMAX = Hook("vllm._custom_ops:topk_softmax", "It is compiled CUDA code.")
TOP_K_SIGMOID = Hook("vllm._custom_ops:topk_sigmoid", "It is compiled CUDA code.")
RMS_NORM = Hook("vllm._custom_ops:rms_norm", "DFlash calls this CUDA kernel directly.")
ROTARY_EMBEDDING = Hook(
    "vllm._custom_ops:rotary_embedding", "DFlash calls this CUDA kernel directly."
)
TOWER_ATTENTION = Hook(
    "vllm.model_executor.layers.attention.mm_encoder_attention:MMEncoderAttention.forward_native",
    "Off CUDA it always takes PyTorch's attention, which reads the images' sizes on the host.",
)
