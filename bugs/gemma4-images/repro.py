"""TRITON_ATTN: wrong output with cudagraph_mode=PIECEWISE

It starts a tiny model with random weights, and exits with 2 while its output is wrong.
It hands the model runner exact batches, in place of the scheduler's.
With --eager it runs without CUDA graphs. Written for vLLM 0.35.0.
"""

import json
import os
import random
import sys
import tempfile

os.environ.update(
    {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_V2_MODEL_RUNNER": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_BREAKABLE_CUDAGRAPH": "1",
        "VLLM_HAS_FLASHINFER_CUBIN": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_DISABLE_COMPILE_CACHE": "1",
        "VLLM_DEEP_GEMM_WARMUP": "skip",
        "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
    }
)
folder, rank = tempfile.TemporaryDirectory(), 0

import torch
from vllm import EngineArgs, SamplingParams
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.multimodal import inputs as mm
from vllm.v1.core.sched import scheduler as scheduling
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.request import Request
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput

CONFIG = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "image_token_id": 511,
    "vision_config": {},
    "text_config": {
        "model_type": "gemma4_text",
        "hidden_size": 512,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": 512,
        "max_position_embeddings": 8192,
        "use_bidirectional_attention": "vision",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 100,
        "global_head_dim": 128,
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 16,
    },
}
ARGUMENTS = {
    "language_model_only": True,
    "enable_mm_embeds": True,
    "skip_mm_profiling": True,
    "mm_processor_cache_gb": 0,
    "dtype": "bfloat16",
    "attention_backend": "TRITON_ATTN",
    "max_model_len": 8192,
    "max_num_seqs": 136,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 2147483648,
    "gpu_memory_utilization": 0.01,
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "PIECEWISE",
        "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64, 128, 136, 256],
    },
    "kernel_config": {
        "enable_flashinfer_autotune": False,
        "enable_cutedsl_warmup": False,
        "enable_jit_warmup": False,
        "moe_backend": "triton",
    },
    "enable_prefix_caching": False,
    "async_scheduling": False,
}
ALLOWED = 0.175  # Of |row - true row| / |true row|. Rounding stays below this.


@register_model_loader("drawn")
class DrawnWeights(BaseModelLoader):
    """Dummy weights are so small that attention would not matter."""

    def download_model(self, model_config):
        pass

    @torch.no_grad()
    def load_weights(self, model, model_config):
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            routes = name.endswith((".gate.weight", ".router.weight"))  # Rounding must not reroute.
            if routes or name.endswith("bias") or not weight.is_floating_point():
                weight.zero_()
            elif weight.dim() == 1 or name.endswith("A_log"):
                weight.fill_({"A": -0.05, "A_log": -3}.get(name.rpartition(".")[2], 1))
            else:
                gain = 1.5 if "q" in name.split(".")[-2] else 1
                weight.normal_(0, 0.5 if "embed" in name else gain * weight.shape[-1] ** -0.5)
        for part in model.modules():
            # Scaled up, the embeddings would drown the layers.
            if hasattr(part, "normalizer") and hasattr(part, "embed_tokens"):
                part.embed_tokens.weight.normal_(0, 0.5 / float(part.normalizer))


# The embeddings of some tokens stand in for an image, so no encoder and no processor is needed.
class Budget:
    encoder_compute_budget = encoder_cache_size = 1 << 20


def encode(runner, items):
    embed = runner.model.get_language_model().embed_input_ids
    return [embed(item["tokens"].data.to(runner.device)) for _, item in items]


scheduling.MultiModalBudget, EncoderRunner.execute_mm_encoder = lambda *args: Budget, encode
if "--eager" in sys.argv:
    ARGUMENTS["compilation_config"]["cudagraph_mode"] = "NONE"
os.mkdir(model := f"{folder.name}/{rank}")
with open(f"{model}/config.json", "w") as file:
    json.dump(CONFIG, file)
ARGUMENTS.update(model=model, load_format="drawn", skip_tokenizer_init=True)
config = EngineArgs(**ARGUMENTS).create_engine_config()
core = EngineCore(config, Executor.get_class(config), False)
vocabulary, seeded = range(config.model_config.get_vocab_size()), random.Random(0)

# Each query is (request, first position, tokens, length of the prompt, drafts, rejected drafts).
# An empty step is a dummy run.
STEPS = [
    [
        (0, 0, 8, 8, 0, 0),
        (1, 0, 8, 8, 0, 0),
        (2, 0, 8, 8, 0, 0),
        (3, 0, 8, 8, 0, 0),
        (4, 0, 8, 8, 0, 0),
        (5, 0, 8, 8, 0, 0),
        (6, 0, 8, 8, 0, 0),
        (7, 0, 8, 8, 0, 0),
        (8, 0, 8, 8, 0, 0),
        (9, 0, 8, 8, 0, 0),
        (10, 0, 8, 8, 0, 0),
        (11, 0, 8, 8, 0, 0),
        (12, 0, 8, 8, 0, 0),
        (13, 0, 8, 8, 0, 0),
        (14, 0, 8, 8, 0, 0),
        (15, 0, 8, 8, 0, 0),
    ],
]
LENGTHS = {
    0: 8,
    1: 8,
    2: 8,
    3: 8,
    4: 8,
    5: 8,
    6: 8,
    7: 8,
    8: 8,
    9: 8,
    10: 8,
    11: 8,
    12: 8,
    13: 8,
    14: 8,
    15: 8,
}
TOKENS = {n: seeded.choices(vocabulary, k=length + 1) for n, length in LENGTHS.items()}
IMAGES = {
    0: [(1, 6)],
    1: [(3, 4)],
    2: [],
    3: [(5, 2)],
    4: [(2, 2)],
    5: [],
    6: [(3, 4)],
    7: [(5, 2)],
    8: [],
    9: [(3, 2)],
    10: [(2, 4)],
    11: [],
    12: [(3, 2)],
    13: [(1, 6)],
    14: [],
    15: [(1, 6)],
}  # Of each request, their first positions and their sizes.
merge = getattr(getattr(config.model_config.hf_config, "vision_config", 0), "spatial_merge_size", 1)
FEATURES = {n: [] for n in LENGTHS}
for n, start, size in [(own, *image) for own in IMAGES for image in IMAGES[own]]:
    data = {
        "tokens": TOKENS[n][start : start + size],
        "image_grid_thw": [1, 2 * merge, size // 2 * merge],
    }
    item = {
        key: mm.MultiModalFieldElem(torch.tensor(data[key]), mm.MultiModalBatchedField())
        for key in data
    }
    place = mm.PlaceholderRange(start, size)
    FEATURES[n].append(
        mm.MultiModalFeatureSpec(mm.MultiModalKwargsItem(item), "image", f"{n}@{start}", place)
    )
    TOKENS[n][start : start + size] = [vocabulary[-1]] * size
executor, scheduler, cache = core.model_executor, core.scheduler, core.scheduler.kv_cache_manager
runner = executor.driver_worker.worker.model_runner


def on_device(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=runner.device)


@torch.inference_mode()
def run(steps):
    """Gives the hidden state of each request and position."""
    for layer in runner.kv_caches:  # As on a server that has been busy.
        if layer.is_floating_point() and layer.element_size() > 1:
            layer[1:].normal_()
    requests, rows, ended = {}, {}, set()
    for number, batch in enumerate([*steps, None]):
        cache.new_step_starts()
        output, samples = SchedulerOutput.make_empty(), {}
        output.finished_req_ids = ended
        for n, start, count, prompt, drafts, rejected in batch or ():
            name, end = str(n), start + count
            if start == 0:
                requests[n] = Request(
                    name, TOKENS[n][:prompt], SamplingParams(max_tokens=1 << 20), None
                )
            request = requests[n]
            request.mm_features = FEATURES[n]
            if due := [
                i for i, image in enumerate(FEATURES[n]) if start <= image.mm_position.offset < end
            ]:
                output.scheduled_encoder_inputs[name] = due
            request.num_computed_tokens = start
            blocks = cache.allocate_slots(request, count, 0, None, scheduler.num_lookahead_tokens)
            if start == 0:
                ids = cache.get_block_ids(name), TOKENS[n][:prompt]
                output.scheduled_new_reqs.append(NewRequestData.from_request(request, *ids))
            else:
                running = output.scheduled_cached_reqs
                running.req_ids.append(name)
                running.new_block_ids.append(blocks.get_block_ids(allow_none=True))
                running.num_computed_tokens.append(start)
                running.num_output_tokens.append(request.num_output_tokens)
            if drafts:  # Those of a new request are placeholders.
                drafted = TOKENS[n][start + 1 : end] if start else [-1] * drafts
                output.scheduled_spec_decode_tokens[name] = drafted
                if start:
                    slot = runner.req_states.req_id_to_index[name]
                    runner.req_states.draft_tokens[slot, :drafts] = on_device(drafted)
            sampled = TOKENS[n][end - drafts : end - rejected + 1] if end >= prompt else []
            request.append_output_token_ids(sampled)
            samples[name] = n, start, count, 1 if drafts and not start else count, sampled, rejected
        for n, _, count, *_ in sorted(batch or (), key=lambda query: query[1] == 0):
            output.num_scheduled_tokens[str(n)] = count
        output.total_num_scheduled_tokens = sum(output.num_scheduled_tokens.values())
        output.num_spec_tokens_to_schedule = scheduler.num_spec_tokens
        output.new_block_ids_to_zero = scheduler._get_new_block_ids_to_zero()

        def sample(hidden_states, inputs, grammar, samples=samples):
            """Keeps the rows, and samples the tokens above."""
            order, first = [samples[name] for name in inputs.req_ids], 0
            for n, start, count, real, *_ in order:
                rows.update(
                    {(n, start + i): hidden_states[first + i].float().cpu() for i in range(real)}
                )
                first += count
            width = 1 + scheduler.num_spec_tokens
            tokens = on_device(
                [((each[4] or [0]) + [-1] * width)[:width] for each in order], torch.int64
            )
            counts = (
                on_device([len(each[4]) for each in order]),
                on_device([each[5] for each in order]),
            )
            return SamplerOutput(tokens, None, None, *counts), *counts

        runner.sample = sample
        executor.execute_model(output)
        if batch:
            executor.sample_tokens(None)
        elif batch is not None:
            executor.execute_dummy_batch()
        later = {query[0] for step in steps[number + 1 :] for query in step}
        ended = {str(n) for n in requests if n not in later}
        for name in ended:
            cache.free(requests.pop(int(name)))
    return rows


rows, dispatch = run(STEPS), model_runner.dispatch_cg_and_sync_dp
model_runner.dispatch_cg_and_sync_dp = lambda *a, **k: dispatch(*a, **k | {"need_eager": True})
truth = run(STEPS)

errors = {at: ((row - truth[at]).norm() / truth[at].norm()).item() for at, row in rows.items()}
wrong = [at for at, error in errors.items() if not error <= ALLOWED]
if rank == 0:
    for request, position in wrong[:8]:
        print(f"request {request}, position {position}: off by {errors[request, position]:.3g}")
    source = "the same steps without graphs"
    print(f"{len(wrong)} of {len(rows)} rows differ by more than {ALLOWED} from {source}")
sys.exit(2 if wrong else 0)
