"""A tiny MOSS-Audio gets one prompt with a sound: under torch.compile, and with `enforce_eager`.

It needs only vLLM, and exits with 0 once both give the same logits.
"""

import gc
import os
import sys
import tempfile

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_USE_BREAKABLE_CUDAGRAPH="0",  # The default for this model.
    VLLM_DISABLE_COMPILE_CACHE="1",
)

import numpy
import torch
import transformers
from tokenizers import Tokenizer, models
from vllm import LLM, SamplingParams

SPECIAL = ["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]
TEXT = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
AUDIO = {
    "d_model": 128,
    "output_dim": 128,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 128,
    "downsample_hidden_size": 8,
    "deepstack_encoder_layer_indexes": [0],
}
ARGUMENTS = {
    "load_format": "dummy",
    "mm_processor_kwargs": {"audio_start_id": 0, "audio_token_id": 1, "audio_end_id": 2},
    "limit_mm_per_prompt": {"audio": 1},
    "attention_backend": "TRITON_ATTN",
    "dtype": "float16",
    "max_logprobs": -1,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,
}
ALLOWED = 0.05

folder = tempfile.TemporaryDirectory()
transformers.Qwen3Config(
    **TEXT,
    architectures=["MossAudioModel"],
    language_config=TEXT,
    audio_config=AUDIO,
    adapter_hidden_size=128,
).save_pretrained(folder.name)
words = {word: number for number, word in enumerate([*SPECIAL, *map(str, range(3, 512))])}
transformers.PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel(words, "3")), extra_special_tokens=SPECIAL
).save_pretrained(folder.name)


def draw_weights(model):
    """vLLM's dummy weights are so small that the sound would not matter."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.data.fill_(name.endswith("weight"))


def logits(**arguments):
    llm = LLM(folder.name, **ARGUMENTS, **arguments)
    llm.apply_model(draw_weights)
    sound = numpy.sin(numpy.arange(8000) / 5, dtype="float32"), 16000
    prompt = {"prompt_token_ids": [0, 1, 2, 10], "multi_modal_data": {"audio": sound}}
    wanted = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
    (found,) = llm.generate(prompt, wanted, use_tqdm=False)[0].outputs[0].logprobs
    values = torch.tensor([found[token].logprob for token in words.values()])
    return values - values.mean()


compiled = logits(compilation_config={"backend": "eager", "custom_ops": ["none"]})
gc.collect()
eager = logits(enforce_eager=True)
error = float((compiled - eager).norm() / eager.norm())
print(f"The compiled logits are off by {error:.3g} from eager ones (allowed {ALLOWED}).")
sys.exit(0 if error <= ALLOWED else 2)
