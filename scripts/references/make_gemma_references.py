"""As make_ocr_family_references.py, for Gemma 3 and each size of Gemma 4.

It also needs the packages of make_quantised_references.py. Each checkpoint has the published one's
tensor names and traits. Its window is shorter than an image, and than a frame of video.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import quantisers
import torch
import transformers
from make_checkpoint_references import OUT, answer_text, load_text
from make_clip_references import VIDEO_CASES, answer, reference_files
from make_family_references import CASES, image_sizes
from make_ocr_family_references import add_unused, edit_config, load, lora
from make_quantised_references import matrices
from make_reference import DATA, fp8_kv, generate, randomise, tiny_template, tiny_tokenizer, write
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision.transforms.v2 import functional as torchvision_functions
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.gemma4.modeling_gemma4 import create_masks_for_vision_model
from transformers.models.gemma4_unified import modeling_gemma4_unified

LONG_TEXT = " ".join(str(3**power) for power in range(30))
# A page ends after the second image, and the next one during the reply.
GEMMA_CASES = {**CASES, "text": [LONG_TEXT], "two_images": [*CASES["two_images"], LONG_TEXT[:58]]}
MARKS = {"image": "<|image|>", "video": "<|video|>"}
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 24,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": 0,
}
# Low bases, so that the pairs turn within a short prompt.
SLIDING_ROPE = {"rope_type": "default", "rope_theta": 100.0}
GEMMA3_ROPE = {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0}
GEMMA4_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 300.0}
GEMMA3 = {
    "query_pre_attn_scalar": 21,
    "rope_parameters": {"sliding_attention": SLIDING_ROPE, "full_attention": GEMMA3_ROPE},
}
GEMMA4 = {
    "global_head_dim": 32,
    "final_logit_softcapping": 6.0,  # which a random model's logits come near
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {"sliding_attention": SLIDING_ROPE, "full_attention": GEMMA4_ROPE},
}
SMALL = {**GEMMA4, "hidden_size_per_layer_input": 32, "intermediate_size": 32}
LARGE = {
    **GEMMA4,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
TOWER = {"patch_size": 4, "num_hidden_layers": 2, "position_embedding_size": 48}
# The small tower's heads do not divide between two devices, and the large one's need padding.
SMALL_TOWER = {**TOWER, "heads": 3, "head_dim": 8, "use_clipped_linears": True}
LARGE_TOWER = {**TOWER, "heads": 1, "head_dim": 36, "standardize": True}


def text_config(pattern, vocab, **sizes):
    """`pattern` has an s for each sliding layer, and an f for each full one."""
    kinds = [{"s": "sliding_attention", "f": "full_attention"}[letter] for letter in pattern]
    layers = {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    if sizes.get("hidden_size_per_layer_input"):
        sizes["vocab_size_per_layer_input"] = vocab
    return json.loads(json.dumps({**TEXT, **layers, "vocab_size": vocab, **sizes}))


def random_gemma(model):
    """`randomise`, with values for the buffers, and for what would otherwise hide a mistake."""
    torch.manual_seed(0)
    model = randomise(model)
    is_zero_centered = model.config.model_type.startswith("gemma3")
    for name, tensor in model.state_dict().items():
        if re.search(r"(layer_scalar|per_expert_scale|std_scale)$", name):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("router.scale"):
            tensor.normal_(8, 2)
        elif name.endswith(("_min", "_max")):
            tensor.uniform_(1, 2.5).mul_(1 if name.endswith("_max") else -1)
        elif name.endswith(("position_embedding_table", "pos_embedding", "std_bias")):
            tensor.normal_(0, 1)
        elif name.endswith("k_norm.weight"):  # or attention would pick one key and ignore the rest
            tensor.normal_(1, 0.2).mul_(0.5 if is_zero_centered else 2 * len(tensor) ** -0.5)
            tensor.sub_(int(is_zero_centered))
        elif re.search(r"^model\.(language_model\.)?norm\.", name):  # or it repeats one token
            tensor.normal_(-int(is_zero_centered), 1)
    # So that no reply holds the token of an image, which the reference would take for one.
    model.get_input_embeddings().weight.data[257:] *= 0.1
    return model


def save(name, config, processor):
    folder = DATA / f"tiny-{name}"
    random_gemma(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(
        folder
    )
    processor.save_pretrained(folder)
    write_answers(folder / "expected.json", load(folder), processor)
    return folder


def write_answers(path, model, processor):
    write(path, {name: generate(model, processor, parts) for name, parts in GEMMA_CASES.items()})


def gemma3():
    marks = {
        "boi_token": "<start_of_image>",
        "image_token": "<image_soft_token>",
        "eoi_token": "<end_of_image>",
    }
    tokenizer = tiny_tokenizer([], extra_special_tokens=marks)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 64, "width": 64})
    template = tiny_template(marks["boi_token"])
    processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=64)
    vision = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 2, "image_size": 64, "patch_size": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=text_config("ssfs", len(tokenizer), **GEMMA3),
        vision_config=vision,
        mm_tokens_per_image=64,
        image_token_index=tokenizer.image_token_id,
    )
    folder = save("gemma3", config, processor)
    lora(folder, processor, ["q_proj", "fc1", "down_proj"])

    def as_published(name):
        return re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)

    file = folder / "model.safetensors"
    save_file({as_published(name): tensor for name, tensor in load_file(file).items()}, file)


def gemma4_processor(prefix):
    marks = {"boi_token": "<|image>", "image_token": MARKS["image"], "eoi_token": "<image|>"}
    marks |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
    tokenizer = tiny_tokenizer([], extra_special_tokens=marks, pad_token="<end>")
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    is_unified = prefix == "Gemma4Unified"  # which has no Pillow version
    images = f"{prefix}ImageProcessor{'' if is_unified else 'Pil'}"
    return getattr(transformers, f"{prefix}Processor")(
        getattr(transformers, f"{prefix}AudioFeatureExtractor")(),
        getattr(transformers, images)(**sizes),
        tokenizer,
        getattr(transformers, f"{prefix}VideoProcessor")(num_frames=3, **sizes),
        tiny_template(MARKS["image"]),
    )


def gemma4(name, pattern, text, vision, prefix="Gemma4"):
    processor = gemma4_processor(prefix)
    if heads := vision.get("heads"):
        vision = {key: value for key, value in vision.items() if key != "heads"}
        vision |= {"num_attention_heads": heads, "num_key_value_heads": heads}
        vision |= {"hidden_size": heads * vision["head_dim"], "intermediate_size": 44}
    config = getattr(transformers, f"{prefix}Config")(
        text_config=text_config(pattern, len(processor.tokenizer), **text),
        vision_config=vision,
        image_token_id=processor.image_token_id,
        video_token_id=processor.video_token_id,
        audio_token_id=processor.audio_token_id,
    )
    folder = save(f"gemma4-{name}", config, processor)
    with tempfile.TemporaryDirectory() as files:
        for file, data in reference_files().items():
            (Path(files) / file).write_bytes(data)
        parts = [*VIDEO_CASES["video_and_image"], LONG_TEXT[:30]]
        case = answer(load(folder), processor, MARKS, parts, {}, Path(files))
    write(folder / "clips.json", {"video_and_image": case})
    return folder, processor


def add_audio_and_shared_keys(folder, shared_layer):
    """What the published E2B and E4B also hold."""
    attention = f"model.language_model.layers.{shared_layer}.self_attn"
    add_unused(
        folder,
        "model.audio_tower.output_proj.weight",
        "model.embed_audio.embedding_projection.weight",
        *(f"{attention}.{part}.weight" for part in ("k_proj", "v_proj", "k_norm")),
    )
    edit_config(folder, lambda config: config.update(audio_config={"model_type": "gemma4_audio"}))


def small_gemma4s():
    text = {**SMALL, "num_key_value_heads": 1, "use_double_wide_mlp": True}
    folder, processor = gemma4("e2b", "ssfsf", {**text, "num_kv_shared_layers": 2}, SMALL_TOWER)
    lora(
        folder, processor, r".*(language_model.*\.([qv]_proj|per_layer_projection)|up_proj\.linear)"
    )
    in_fp8_with_kv_scales(folder, processor)
    add_audio_and_shared_keys(folder, 3)

    text = {**SMALL, "num_kv_shared_layers": 2, "sliding_window": 40}
    folder, _ = gemma4("e4b", "sfssf", text, SMALL_TOWER)
    add_audio_and_shared_keys(folder, 4)


def large_gemma4s():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 256}
    text = {**LARGE, **heads, "global_head_dim": 512, "hidden_size": 32, "intermediate_size": 32}
    vision = {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 16}
    folder, processor = gemma4("12b", "sf", text, vision, "Gemma4Unified")
    lora(folder, processor, ["k_proj", "patch_dense", "embedding_projection"])

    text = {**LARGE, **EXPERTS, "enable_moe_block": True, "intermediate_size": 32}
    in_nvfp4(*gemma4("26b", "ssf", text, LARGE_TOWER))
    gemma4("31b", "ssfsf", {**LARGE, "sliding_window": 40}, LARGE_TOWER)


def language_model(model_type, pattern, sizes):
    folder = OUT / model_type
    tokenizer = tiny_tokenizer([])
    tokenizer.chat_template = tiny_template("")
    vocab = 264  # a multiple of 8 as the published ones are, or XLA would pad the output layer
    text = text_config(pattern, vocab, **sizes | {"hidden_size": 32})
    config = transformers.AutoConfig.for_model(model_type, **text)
    random_gemma(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write(folder / "expected.json", answer_text(load_text(folder), tokenizer, LONG_TEXT))


def with_modelopt(source, processor, quantise, pattern, **config):
    """Quantises the modules that match. Returns the folder, and the model that they widen to."""
    folder = DATA / "quantised" / f"{source.name.removeprefix('tiny-')}+modelopt"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("clips*"), dirs_exist_ok=True)
    model = load(source)
    stored = load_file(folder / "model.safetensors")
    tensors = {name: tensor for name, tensor in stored.items() if ".experts." not in name}
    for name, weight in matrices(model):
        if re.search(pattern, name):
            parts, wide = quantise(weight.clone())
            tensors |= {f"{name}.{key}": value.contiguous() for key, value in parts.items()}
            weight.copy_(wide)
    save_file(tensors, folder / "model.safetensors")
    config |= {"kv_cache_quant_algo": "FP8"}
    config["exclude_modules"] += ["lm_head", "model.embed_vision*", "model.vision_tower*"]
    write(folder / "hf_quant_config.json", {"quantization": config})
    write_answers(folder / "expected.json", model, processor)
    return folder, model


def in_nvfp4(source, processor):
    """As NVIDIA publishes the 26B: only the experts, with a tensor for each."""
    plain = [
        f"model.language_model.layers.{layer}.{part}*"
        for layer in range(3)
        for part in ("mlp", "router", "self_attn")
    ]
    config = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": plain}
    with_modelopt(source, processor, quantisers.modelopt_nvfp4, r"\.experts\.", **config)


def in_fp8_with_kv_scales(source, processor):
    """Each layer has other scales, and those of a layer that shares KV must not be used."""
    config = {"quant_algo": "FP8", "exclude_modules": []}
    quantise = quantisers.modelopt_fp8
    folder, model = with_modelopt(source, processor, quantise, "language_model", **config)

    def scale_of(part, layer):
        return {"k": 2.0**-9, "v": 2.0**-7}[part] * (layer + 1)

    scales = {
        f"model.language_model.layers.{layer}.self_attn.{part}_proj.{part}_scale": (
            torch.tensor(scale_of(part, layer))
        )
        for layer in range(model.config.text_config.num_hidden_layers)
        for part in "kv"
    }
    file = folder / "model.safetensors"
    save_file(load_file(file) | scales, file)
    with fp8_kv(scale_of):
        write_answers(folder / "expected-fp8-kv.json", model, processor)


def write_token_counts():
    def tokens(width, height):
        sides = get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
        return sides[0] * sides[1] // 48**2

    thin = [(6000, 11), (9, 4000), (2000, 7), (1, 281)]
    counts = {
        "gemma4": [tokens(*size) for size in image_sizes()],
        "gemma4 thin": [[*size, tokens(*size)] for size in thin],
    }
    write(DATA / "gemma-token-counts.json", counts)


def resize_with_pillow(pixels, size, interpolation, antialias):
    """As the references for images do. torchvision's rounding differs by a level here and there."""
    frames = pixels.reshape(-1, *pixels.shape[-3:]).permute(0, 2, 3, 1).numpy()
    resized = [Image.fromarray(frame).resize(size[::-1], interpolation) for frame in frames]
    stacked = torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2)
    return stacked.reshape(*pixels.shape[:-2], *size)


def masks_of_the_other_sizes(block_sequence_ids=None, **options):
    """The 12B's `forward` lets images look ahead in full layers too. Its mask helper does not."""
    if block_sequence_ids is None or block_sequence_ids.max() < 0:
        return transformers.masking_utils.create_masks_for_generate(**options)
    return create_masks_for_vision_model(block_sequence_ids=block_sequence_ids, **options)


if __name__ == "__main__":
    write_token_counts()
    gemma3()
    with (
        patch.object(torchvision_functions, "resize", resize_with_pillow),
        patch.object(
            modeling_gemma4_unified, "create_masks_for_generate", masks_of_the_other_sizes
        ),
    ):
        small_gemma4s()
        large_gemma4s()
    language_model("gemma3_text", "sf", GEMMA3)
    language_model("gemma4_text", "sfsf", {**SMALL, "num_kv_shared_layers": 2})
    language_model("gemma4_unified_text", "sf", LARGE)
