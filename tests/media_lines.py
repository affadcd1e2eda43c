"""Lines of `vllm serve` for tiny models that take images or audio, with drawn weights."""

import math

import transformers
from msgspec.structs import replace

from cgcheck.engine.models.folders import write_config
from tests.serve_lines import line_of, tokenizer_of

LAYERS = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
TEXT = LAYERS | {"num_hidden_layers": 2, "vocab_size": 512}
VISION = LAYERS | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 16}
ONLY_THE_CONTENT = "{{ messages[0].content }}"


def line_with_images(setup, folder, graphs=None, emulated=False):
    """For a setup with Qwen3-VL. A server needs a tokenizer and a processor for images."""
    marks = ["<|vision_start|>", "<|vision_end|>", "<|video_pad|>", "<|image_pad|>"]
    first = setup.model["image_token_id"] - len(marks) + 1
    tower = setup.model["vision_config"]
    sizes = {"patch_size": tower["patch_size"], "merge_size": tower["spatial_merge_size"]}
    token = math.prod(sizes.values()) ** 2
    sizes["size"] = {"shortest_edge": 4 * token, "longest_edge": 12 * token}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer_of(first, marks),
        transformers.Qwen3VLVideoProcessor(**sizes),
        chat_template=ONLY_THE_CONTENT,
    ).save_pretrained(folder)
    ids = ("vision_start_token_id", "vision_end_token_id", "video_token_id")
    write_config(setup.model | dict(zip(ids, range(first, first + 3), strict=True)), folder)
    line = line_of(setup, None, graphs, emulated)._replace(model=str(folder))
    encoder = {"mm_encoder_attn_backend": "TRITON_ATTN"} if emulated else {}
    return line.changed(skip_tokenizer_init=None, limit_mm_per_prompt={"video": 0}, **encoder)


def moss_audio(folder):
    """Its forward takes a sound's features from an attribute, which it then sets to None."""
    text = TEXT | {"num_key_value_heads": 2, "head_dim": 64}
    audio = dict.fromkeys(("d_model", "output_dim", "encoder_ffn_dim"), 128)
    audio |= {"encoder_layers": 1, "encoder_attention_heads": 2, "downsample_hidden_size": 8}
    transformers.Qwen3Config(
        **text,
        architectures=["MossAudioModel"],
        language_config=text,
        audio_config=audio | {"deepstack_encoder_layer_indexes": [0]},
        adapter_hidden_size=128,
    ).save_pretrained(folder)
    tokenizer = tokenizer_of(509, ["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"])
    tokenizer.chat_template = ONLY_THE_CONTENT
    tokenizer.save_pretrained(folder)
    ids = {"audio_start_id": 509, "audio_token_id": 510, "audio_end_id": 511}
    return {"mm_processor_kwargs": ids}


def granite_vision(folder):
    pictures = {"image_grid_pinpoints": [[32, 32]]}
    features = {"vision_feature_select_strategy": "full", "downsample_rate": "1/2"}
    transformers.Granite4VisionConfig(
        architectures=["Granite4VisionForConditionalGeneration"],
        text_config=TEXT,
        vision_config=VISION | {"model_type": "siglip_vision_model"},
        image_token_index=511,
        deepstack_layer_map=[[-1, 0]],
        spatial_target_layers=[1, 1, 1, 1],
        **pictures | features,
    ).save_pretrained(folder)
    transformers.Granite4VisionProcessor(
        transformers.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=32, **pictures),
        tokenizer_of(511, ["<image>"]),
        patch_size=16,
        chat_template=ONLY_THE_CONTENT,
        **features,
    ).save_pretrained(folder)
    return {}


def clip(folder):
    width = {"projection_dim": 128}
    text = TEXT | width | {"bos_token_id": 510, "eos_token_id": 511}
    transformers.CLIPConfig(
        architectures=["CLIPModel"], text_config=text, vision_config=VISION, **width
    ).save_pretrained(folder)
    words = [*map(str, range(510)), "<|startoftext|>", "<|endoftext|>"]
    transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        transformers.CLIPTokenizer({word: number for number, word in enumerate(words)}, []),
    ).save_pretrained(folder)
    return {}


def siglip(folder):
    text = TEXT | {"bos_token_id": 510, "eos_token_id": 511}
    transformers.SiglipConfig(
        architectures=["SiglipModel"], text_config=text, vision_config=VISION
    ).save_pretrained(folder)
    images = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    transformers.SiglipProcessor(images, tokenizer_of(512)).save_pretrained(folder)
    return {}


def line_with_model(write, setup, folder, graphs=None, emulated=False):
    """`write` saves the model's files and gives its options. `setup` gives all the others."""
    line = line_of(replace(setup, no_reference="its weights are drawn"), None, graphs, emulated)
    options = write(folder)
    return line._replace(model=str(folder)).changed(skip_tokenizer_init=None, **options)
