"""As make_family_references.py, for GLM, PaddleOCR-VL and the models with Pixtral's tower.

It also needs torchvision, PyAV and PEFT. Each checkpoint has the published one's tensor names.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from make_checkpoint_references import adapter
from make_clip_references import VIDEO_CASES, answer, reference_files, resizing_with_pillow
from make_family_references import CASES, DECODER, ROPE, image_sizes
from make_reference import DATA, generate, randomise, tiny_template, tiny_tokenizer, write
from safetensors.torch import load_file, save_file
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size
from transformers.video_utils import VideoMetadata

TEXT = {**DECODER, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
GLM_MARKS = {
    "image": "<|begin_of_image|><|image|><|end_of_image|>",
    "video": "<|begin_of_video|><|video|><|end_of_video|>",
}
GLM_VIDEO_SIZE = {"shortest_edge": 2048, "longest_edge": 50_000}
PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "intermediate_size": 32,
    "hidden_act": "silu",
    "patch_size": 8,
    "image_size": 152,
}
# Both the stretch and the queries' growth begin well inside each prompt.
YARN = {
    **ROPE,
    "rope_type": "yarn",
    "factor": 16.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def load(folder, model_class=transformers.AutoModelForImageTextToText, **options):
    return model_class.from_pretrained(folder, dtype=torch.float32, **options)


def write_answers(path, model, processor):
    write(path, {name: generate(model, processor, parts) for name, parts in CASES.items()})


def save(name, config, processor):
    folder = DATA / f"tiny-{name}"
    torch.manual_seed(0)
    randomise(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    write_answers(folder / "expected.json", load(folder), processor)
    return folder


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def add_unused(folder, *names):
    """Tensors that the published checkpoint has, and that transformers skips."""
    file = folder / "model.safetensors"
    save_file(load_file(file) | {name: torch.zeros(1) for name in names}, file)


def glm_processor(prefix):
    tokenizer = tiny_tokenizer(re.findall(r"<.*?>", "".join(GLM_MARKS.values())))
    size = {"shortest_edge": 2048, "longest_edge": 51_200}
    images = transformers.Glm4vImageProcessorPil(patch_size=8, size=size)
    videos = getattr(transformers, f"{prefix}VideoProcessor")(patch_size=8, size=GLM_VIDEO_SIZE)
    processor_class = getattr(transformers, f"{prefix}Processor")
    template = tiny_template(GLM_MARKS["image"])
    return processor_class(images, tokenizer, resizing_with_pillow(videos), template)


def glm(name, config_class, vision, text):
    processor = glm_processor("Glm4v")
    ids = {}
    for kind, marks in GLM_MARKS.items():
        keys = f"{kind}_start_token_id", f"{kind}_token_id", f"{kind}_end_token_id"
        ids |= dict(zip(keys, processor.tokenizer.encode(marks), strict=True))
    tower = {"depth": 2, "patch_size": 8, "image_size": 56, "intermediate_size": 32}
    config = config_class(
        vision_config={**tower, "num_heads": 2, "out_hidden_size": text["hidden_size"], **vision},
        text_config={**TEXT, "vocab_size": len(processor.tokenizer), **text},
        **ids,
    )
    return save(name, config, processor)


def glm4v():
    rope = {**ROPE, "mrope_section": [4, 6, 6], "partial_rotary_factor": 0.5}
    text = {"hidden_size": 128, "intermediate_size": 64, "attention_bias": True}
    text["rope_parameters"] = rope
    folder = glm("glm4v", transformers.Glm4vConfig, {"hidden_size": 64}, text)
    with tempfile.TemporaryDirectory() as files:
        for name, data in reference_files().items():
            (Path(files) / name).write_bytes(data)
        for prefix, file in (("Glm4v", "clips.json"), ("Glm46V", "clips-4.6.json")):
            processor = glm_processor(prefix)
            parts = VIDEO_CASES["video"]  # transformers fails on a video beside an image
            case = answer(load(folder), processor, GLM_MARKS, parts, {}, Path(files))
            write(folder / file, {"video": case})
    write(folder / "video_preprocessor_config.json", {"size": GLM_VIDEO_SIZE})
    in_blocks(folder)
    lora(folder, glm_processor("Glm4v"), ["q_proj", "k_proj", "gate_up_proj", "qkv", "downsample"])


def glm_ocr():
    text = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    text["rope_parameters"] = {**ROPE, "mrope_section": [16, 24, 24]}
    folder = glm("glm-ocr", transformers.GlmOcrConfig, {"hidden_size": 128, "depth": 1}, text)
    add_unused(folder, "model.language_model.layers.2.eh_proj.weight")


def paddleocr():
    marks = ["<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"]
    tokenizer = tiny_tokenizer(marks, extra_special_tokens={"image_token": marks[1]})
    images = transformers.PaddleOCRVLImageProcessorPil(
        patch_size=8, min_pixels=1024, max_pixels=25_600, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    processor = transformers.PaddleOCRVLProcessor(images, tokenizer, tiny_template("".join(marks)))
    keys = "vision_start_token_id", "image_token_id", "vision_end_token_id"
    text = {**TEXT, "vocab_size": len(tokenizer), "head_dim": 128, "tie_word_embeddings": False}
    vision = {"hidden_size": 72, "num_attention_heads": 1, "intermediate_size": 40}
    config = transformers.PaddleOCRVLConfig(
        vision_config={**vision, "num_hidden_layers": 2, "patch_size": 8, "image_size": 60},
        text_config={**text, "rope_parameters": {**ROPE, "mrope_section": [16, 24, 24]}},
        tie_word_embeddings=False,
        **dict(zip(keys, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )
    folder = save("paddleocr-vl", config, processor)
    lora(folder, processor, ["q_proj", "linear_1"])

    def flatten(config):
        rope = config.pop("text_config")["rope_parameters"]
        config.update(text, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
        config["vision_config"]["model_type"] = "paddleocr_vl"

    edit_config(folder, flatten)
    add_unused(
        folder,
        "visual.vision_model.head.probe",
        "visual.vision_model.embeddings.packing_position_embedding.weight",
    )


def pixtral_images():
    return transformers.PixtralImageProcessorPil(patch_size=8, size={"longest_edge": 152})


def ministral3():
    tokenizer = tiny_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    template = tiny_template("[IMG]")
    processor = transformers.PixtralProcessor(pixtral_images(), tokenizer, 8, 2, template)
    text = {**TEXT, "vocab_size": len(tokenizer), "head_dim": 128}
    config = transformers.Mistral3Config(
        vision_config=PIXTRAL,
        text_config={**text, "model_type": "ministral3", "rope_parameters": YARN},
        image_token_index=processor.image_token_id,
        tie_word_embeddings=False,
    )
    folder = save("ministral3", config, processor)
    by_tensor(folder, processor)

    plain = {**text, "rope_parameters": ROPE, "sliding_window": None, "rms_norm_eps": 1e-5}
    config.text_config = transformers.MistralConfig(**plain)
    write_answers(folder / "expected-mistral.json", load(folder, config=config), processor)


def lighton():
    marks = {
        "image_token": "<|image_pad|>",
        "image_break_token": "<|vision_pad|>",
        "image_end_token": "<|vision_end|>",
    }
    tokenizer = tiny_tokenizer([], extra_special_tokens=marks)
    template = tiny_template("<|image_pad|>")
    processor = transformers.LightOnOcrProcessor(pixtral_images(), tokenizer, 8, 2, template)
    text = {**TEXT, "vocab_size": len(tokenizer), "head_dim": 128, "tie_word_embeddings": True}
    config = transformers.LightOnOcrConfig(
        vision_config={**PIXTRAL, "hidden_size": 64, "num_hidden_layers": 2},
        text_config={**text, "model_type": "qwen3", "rope_parameters": ROPE},
        image_token_id=processor.image_token_id,
    )
    folder = save("lighton-ocr", config, processor)
    lora(folder, processor, ["k_proj", "merging_layer"])

    def as_published(config):
        del config["tie_word_embeddings"]
        config.update(model_type="mistral3", architectures=["LightOnOCRForConditionalGeneration"])

    edit_config(folder, as_published)


def lora(folder, processor, modules):
    name = folder.name.replace("tiny", "lora")
    adapter(name, folder, processor, CASES["one_image"], {"r": 2, "target_modules": modules})


def in_fp8(source, processor, config, quantise):
    """`quantise` gives a decoder matrix's tensors. transformers reads them back for the answers."""
    folder = DATA / "quantised" / f"{source.name.removeprefix('tiny-')}+fp8"
    own = shutil.ignore_patterns("clips*", "expected*")
    shutil.copytree(source, folder, ignore=own, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if re.search(r"language_model.*_proj\.weight", name):
            module = name.removesuffix("weight")
            tensors |= {module + key: value for key, value in quantise(weight.float()).items()}
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, lambda each: each.update(quantization_config=config))
    widening = transformers.FineGrainedFP8Config(dequantize=True)
    write_answers(folder / "expected.json", load(folder, quantization_config=widening), processor)


def by_tensor(source, processor):
    """As Ministral 3 is published."""

    def quantise(weight):
        scale = (weight.abs().max() / 440).bfloat16()
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scale, "activation_scale": scale.clone()}

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    config["modules_to_not_convert"] = ["model.vision_tower", "model.multi_modal_projector"]
    in_fp8(source, processor, config, quantise)


def in_blocks(source):
    """The blocks are lower than a head's rotary part, so its rows cross them as they load."""

    def quantise(weight):
        blocks = weight.unflatten(0, (-1, 16)).unflatten(2, (-1, 32))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales[:, 0, :, 0].contiguous()}

    config = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    config["modules_to_not_convert"] = ["model.visual"]
    in_fp8(source, glm_processor("Glm4v"), config, quantise)


def write_token_counts():
    """At the published models' settings."""
    glm_images = transformers.Glm4vImageProcessorPil(
        size={"shortest_edge": 12_544, "longest_edge": 9_633_792}
    )
    paddle_images = transformers.PaddleOCRVLImageProcessorPil(
        min_pixels=147_384, max_pixels=2_822_400
    )

    def pixtral_tokens(width, height, step):
        picture = np.broadcast_to(0, (3, height, width))
        sides = get_resize_output_image_size(picture, 1540, step, "channels_first")
        return (sides[0] // 28) * (sides[1] // 28)

    sizes = image_sizes()
    counts = {
        "glm": [glm_images.get_number_of_image_patches(h, w) // 4 for w, h in sizes],
        "paddleocr": [paddle_images.get_number_of_image_patches(h, w) // 4 for w, h in sizes],
        "pixtral": [pixtral_tokens(*size, step=28) for size in sizes],
        # It gives no token to an image that ends up one patch thin, so each side is made longer.
        "lighton": [pixtral_tokens(w + 60, h + 60, step=14) for w, h in sizes],
    }
    write(DATA / "ocr-token-counts.json", counts)


def write_glm_frames():
    """For videos of many lengths and rates: how many frames are taken, and their numbers' sum."""
    videos = [
        (round(seconds * fps), fps)
        for seconds in (0.4, 1.7, 4, 12.5, 30, 31.3, 299.9, 333, 700, 3000)
        for fps in (1, 5, 6, 24, 30_000 / 1001, 60)
        if seconds * fps >= 1
    ]
    taken = {"videos": videos}
    for prefix in ("Glm4v", "Glm46V"):
        sample = getattr(transformers, f"{prefix}VideoProcessor")().sample_frames
        chosen = (sample(VideoMetadata(total, fps, duration=total / fps)) for total, fps in videos)
        taken[prefix] = [[len(each), int(each.sum())] for each in chosen]
    write(DATA / "tiny-glm4v/frames.json", taken)


if __name__ == "__main__":
    glm4v()
    glm_ocr()
    paddleocr()
    ministral3()
    lighton()
    write_token_counts()
    write_glm_frames()
