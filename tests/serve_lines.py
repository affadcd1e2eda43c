"""The matrix's setups as lines of `vllm serve`, with drawn weights."""

import re
from typing import NamedTuple

import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from cgcheck.core.ranks import ON_LOOPBACK, SHARING_A_GPU
from cgcheck.core.spec import DRAFT_MODEL, merged
from cgcheck.diagnose.line import changed
from cgcheck.engine.models.folders import checkpoints_of, config_folder, model_folder
from cgcheck.engine.models.loading import DRAWN

OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ON_ONE_GPU = {
    "distributed_executor_backend": "mp",
    "disable_custom_all_reduce": True,
    "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
}
SMALL = {"gpu_memory_utilization": 0.01, "kv_cache_memory_bytes": 1 << 30}


class ServeLine(NamedTuple):
    model: str
    options: dict
    variables: dict = OFFLINE
    patches: tuple = ()
    """Those of the test plugin that it needs."""

    @property
    def words(self):
        return ["vllm", "serve", *changed([self.model], self.options)]

    def changed(self, **options):
        line = self._replace(options=merged(self.options, options))
        sizes = (n for name, n in line.options.items() if re.fullmatch(r"\w+_parallel_size", name))
        if max(sizes, default=1) == 1:
            return line
        variables = line.variables | ON_LOOPBACK | SHARING_A_GPU
        options, patches = merged(line.options, ON_ONE_GPU), (*line.patches, "ranks-share-a-gpu")
        return ServeLine(line.model, options, variables, patches)


def line_of(setup, backend=None, graphs=None, emulated=False):
    """Without `graphs`, vLLM picks them, their sizes and the compiler."""
    limits, checkpoints = setup.limits, checkpoints_of(setup)
    options = SMALL | {
        "skip_tokenizer_init": True,
        "dtype": setup.dtype,
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "attention_backend": backend,
        "kernel_config": {"moe_backend": "triton", "enable_flashinfer_autotune": False},
        "load_format": DRAWN if setup.no_reference else None,
        "lora_modules": [f"a{n}={folder}" for n, folder in enumerate(checkpoints.adapters)],
    }
    variables = OFFLINE | {"VLLM_BATCH_INVARIANT": str(int(setup.batch_invariant))}
    if graphs:
        compiled = (
            {"mode": 3, "backend": setup.compiler} if setup.compiler != "none" else {"mode": 0}
        )
        sizes = {"cudagraph_mode": graphs, "cudagraph_capture_sizes": list(limits.capture_sizes)}
        options["compilation_config"] = (
            ({} if setup.defaults else compiled) | sizes | setup.compilation
        )
        options["kernel_config"] |= {"enable_jit_warmup": False, "enable_cutedsl_warmup": False}
        if not setup.defaults:
            variables["VLLM_USE_BREAKABLE_CUDAGRAPH"] = str(int(setup.compiler == "none"))
    if emulated:
        options["compilation_config"]["custom_ops"] = ["none"]
        options["kv_cache_memory_bytes"] = 1 << 22
    if setup.drafts:
        options["speculative_config"] = speculation(setup, backend)
    folder = config_folder(setup.model) if setup.no_reference else checkpoints.models[0]
    draws = setup.no_reference or (setup.drafter and not setup.has_draft_model)
    patches = {"drawn-weights": draws, "calibrated-kv-scales": "kv_cache_dtype" in setup.options}
    line = ServeLine(str(folder), options, variables, tuple(filter(patches.get, patches)))
    return line.changed(**setup.options)


def speculation(setup, backend):
    method = {"method": "ngram_gpu", "prompt_lookup_min": 2, "prompt_lookup_max": 3}
    if setup.drafter:
        method = {
            "method": DRAFT_MODEL,
            "model": str((model_folder if setup.has_draft_model else config_folder)(setup.drafter)),
            "attention_backend": backend,
            "draft_load_config": {"load_format": "auto" if setup.has_draft_model else DRAWN},
        }
    return method | setup.speculation | {"num_speculative_tokens": setup.drafts}


def tokenizer_of(count, marks=()):
    words = ["<unk>", *(f"w{n}" for n in range(1, count)), *marks]
    inner = Tokenizer(WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, extra_special_tokens=list(marks)
    )


def pooling_line(setup, folder, graphs=None, emulated=False):
    """A pooling server does not start without a tokenizer."""
    tokenizer_of(setup.model["vocab_size"]).save_pretrained(folder)
    line = line_of(setup, "TRITON_ATTN", graphs, emulated)
    return line.changed(runner="pooling", skip_tokenizer_init=None, tokenizer=str(folder))
