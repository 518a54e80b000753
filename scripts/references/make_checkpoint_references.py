"""As make_reference.py, for language models, InternVL's other decoders and adapters. It needs PEFT.

It writes tests/data/checkpoints, and smollm2.json for the published model.
"""

import peft
import torch
import transformers
from make_family_references import CASES, DECODER, ROPE, internvl, without_video
from make_large_references import EXPERTS
from make_reference import (
    DATA,
    HOUSE,
    SMOLVLM,
    continuation,
    fp8_kv,
    generate,
    randomise,
    tiny_template,
    tiny_tokenizer,
    write,
)

OUT = DATA / "checkpoints"
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
SHORT = {"original_max_position_embeddings": 64}
LONGROPE = {"short_factor": [1.0] * 8, "long_factor": [1.5 + n / 4 for n in range(8)], **SHORT}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {**ROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}
LANGUAGE_MODELS = {
    "llama": {"rope_parameters": {**ROPE, "rope_type": "llama3", **LLAMA3}},
    "phi3": {"rope_parameters": {**ROPE, "rope_type": "longrope", **LONGROPE}, **SHORT},
    "qwen2": {"rope_parameters": ROPE, "tie_word_embeddings": True},
    "qwen3": {"rope_parameters": ROPE, "head_dim": 32},
    "qwen3_moe": {"rope_parameters": ROPE, **EXPERTS, "norm_topk_prob": False},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 24},
}


def answer_text(model, tokenizer, text):
    messages = [{"role": "user", "content": text}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    return {"text": {"messages": messages, **continuation(model, tokenizer, inputs)}}


def load_text(name, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def language_model(model_type, sizes):
    folder = OUT / model_type
    tokenizer = tiny_tokenizer([])
    tokenizer.chat_template = tiny_template("")
    config = transformers.AutoConfig.for_model(
        model_type, **DECODER | HEADS | sizes, vocab_size=len(tokenizer)
    )
    torch.manual_seed(0)
    randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write(folder / "expected.json", answer_text(load_text(folder), tokenizer, CASES["text"][0]))
    if model_type == "qwen3":
        stretched = load_text(folder, rope_parameters={**ROPE, **YARN})
        write(folder / "expected-yarn.json", answer_text(stretched, tokenizer, CASES["text"][0]))


def sliding_window():
    """Phi-3 with a window of 70 tokens, and prompts that are several windows long."""
    folder = OUT / "phi3"
    model = load_text(folder, sliding_window=70)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def answers():
        texts = {str(n): " ".join(str(n**power) for power in range(n + 30)) for n in (2, 3, 4)}
        return {key: answer_text(model, tokenizer, text)["text"] for key, text in texts.items()}

    write(folder / "expected-window.json", answers())
    with fp8_kv(lambda part, layer: 1.0):
        write(folder / "expected-window-fp8.json", answers())


def adapter(name, base, processor, parts, options, **image_settings):
    """The answer is PEFT's own, with nothing merged."""

    def load():
        return transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)

    torch.manual_seed(1)
    model = peft.get_peft_model(load(), peft.LoraConfig(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.peft_config["default"].base_model_name_or_path = str(base).removeprefix(f"{DATA}/")
    model.to(torch.bfloat16).save_pretrained(OUT / name)
    (OUT / name / "README.md").unlink()
    saved = peft.PeftModel.from_pretrained(load(), OUT / name)
    case = generate(saved, processor, parts, **image_settings)
    write(OUT / name / "expected.json", {"one_image": case})


def idefics3_processor(name):
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(name)
    return processor


def adapters():
    base = DATA / "tiny-qwen3-vl-moe"
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(base)
    processor = without_video(transformers.Qwen3VLProcessor)(
        images, tokenizer, None, chat_template=tokenizer.chat_template
    )
    options = {
        "r": 4,
        "lora_alpha": 6,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "o_proj", "qkv", "linear_fc1", "patch_embed.proj"],
        "rank_pattern": {"v_proj": 2, "layers.1.self_attn.q_proj": 8},
        "alpha_pattern": {"qkv": 3, "layers.0.self_attn.o_proj": 12},
        "modules_to_save": ["lm_head", "language_model.norm"],
    }
    adapter("lora-qwen3-vl-moe", base, processor, CASES["one_image"], options)

    base = DATA / "tiny-idefics3"  # whose output layer is tied, until the adapter parts them
    options = {"r": 2, "target_modules": ["embed_tokens", "k_proj", "down_proj"], "bias": "all"}
    one_tile = {"size": {"longest_edge": 64}}
    adapter(
        "lora-idefics3", base, idefics3_processor(base), CASES["one_image"], options, **one_tile
    )

    options = {"r": 1, "target_modules": r".*layers\.(1|5|9)\.self_attn\.(q|v)_proj"}
    parts = [HOUSE, "Describe this image in detail."]
    one_tile = {"size": {"longest_edge": 512}}
    adapter("lora-smolvlm", SMOLVLM, idefics3_processor(SMOLVLM), parts, options, **one_tile)


if __name__ == "__main__":
    for kind, own_sizes in LANGUAGE_MODELS.items():
        language_model(kind, own_sizes)
    sliding_window()
    for kind in ("llama", "phi3"):
        text = {"model_type": kind, **HEADS, "head_dim": 16, "rope_parameters": ROPE}
        internvl(f"internvl-{kind}", {"hidden_size": 32, "attention_bias": True}, text, OUT)
    adapters()
    smollm2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = transformers.AutoTokenizer.from_pretrained(smollm2)
    write(DATA / "smollm2.json", answer_text(load_text(smollm2), words, "Why is the sky blue?"))
