"""Writes the tests' expected values with transformers and PyTorch, and no part of jaxmm.

Run it in an environment that has those two and Pillow. It writes, under tests/data:
  smolvlm.json        the published model's prompt ids, greedy tokens and log-probabilities
  tiny-idefics3/      a small random checkpoint, and the same values for it
  idefics3-sizes.json the processor's tile grid for seeded image sizes
"""

import json
import random
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
HOUSE, SIGN = "docs/house.png", "tests/data/sign.png"
NEW_TOKENS = 32


def cases(tile):
    """Name -> the message's parts, and the longest edge that its images are resized to."""
    return {
        "text": (["Explain in a long paragraph why the sky is blue. " * 8], tile),
        "one_image": ([HOUSE, "Describe this image in detail."], tile),
        "tiled_image": ([HOUSE, "Describe this image in detail."], 2 * tile),
        "two_images": (["First:", SIGN, "Second:", HOUSE, "Describe both in detail."], tile),
    }


def conversation(parts):
    """The messages, and their images. A part that names a PNG file is an image."""
    content = [
        {"type": "image", "image": part}
        if part.endswith(".png")
        else {"type": "text", "text": part}
        for part in parts
    ]
    paths = [str(ROOT / part["image"]) for part in content if part["type"] == "image"]
    return [{"role": "user", "content": content}], [
        *map(transformers.image_utils.load_image, paths)
    ]


def generate(model, processor, parts, **image_settings):
    messages, images = conversation(parts)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=images or None, return_tensors="pt", **image_settings)
    case = {"messages": messages, "mm_processor_kwargs": image_settings}
    return case | continuation(model, processor, inputs)


def continuation(model, processor, inputs):
    output = model.generate(
        **inputs,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        eos_token_id=[],  # always all 32
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, -NEW_TOKENS:]
    logprobs = torch.cat(output.logits).log_softmax(-1)[range(NEW_TOKENS), tokens]
    return {
        "prompt_ids": inputs["input_ids"][0].tolist(),
        "token_ids": tokens.tolist(),
        "logprobs": [round(value, 6) for value in logprobs.tolist()],
        "text": processor.decode(tokens, skip_special_tokens=True),
    }


def fp8_kv(scale_of):
    """A context in which keys and values are rounded as they are cached."""
    update = transformers.DynamicCache.update

    def rounded(x, scale):
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def rounding_update(cache, keys, values, layer, *rest, **options):
        keys, values = rounded(keys, scale_of("k", layer)), rounded(values, scale_of("v", layer))
        return update(cache, keys, values, layer, *rest, **options)

    return patch.object(transformers.DynamicCache, "update", rounding_update)


def write(path, entries):
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_expected(name, path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)
    processor.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(name)
    tile = model.config.vision_config.image_size
    expected = {
        key: generate(model, processor, parts, size={"longest_edge": edge})
        for key, (parts, edge) in cases(tile).items()
    }
    write(path, expected)


def tiny_tokenizer(markers, **options):
    """One token a byte, then the end token and a family's markers."""
    letters = bytes_to_unicode()
    vocab = {letters[byte]: byte for byte in range(256)}
    options = {"unk_token": None, "bos_token": None, "eos_token": "<end>", **options}
    tokenizer = transformers.GPT2Tokenizer(vocab, [], **options)
    tokenizer.add_tokens(markers, special_tokens=True)
    return tokenizer


def tiny_template(image):
    return (
        "{% for turn in messages %}{{ turn.role }}: {% if turn.content is string %}"
        "{{ turn.content }}{% else %}{% for part in turn.content %}"
        f"{{{{ part.get('text', {json.dumps(image)}) }}}}"
        "{% endfor %}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )


def randomise(model):
    """Weights of unit gain, so that every input sways the output and a mistake cannot hide."""
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data.normal_(0, (2 / weight.shape[-1]) ** 0.5)
        elif weight.ndim > 1:
            weight.data.normal_(0, (2 / weight[0].numel()) ** 0.5)
        elif name.endswith("A_log"):  # so that a state lasts from one chunk to the next
            weight.data.uniform_(-5, -1)
        else:
            weight.data.normal_(float(name.endswith("weight") or "lambda" in name), 0.2)
    return model.to(torch.bfloat16)


def save_tiny_idefics3(folder):
    """Real head sizes, llama3 rotary scaling, a tied head, and a colour scale that is not grey."""
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 256},
        max_image_size={"longest_edge": 64},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.5, 0.4],
    )
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    tokenizer = tiny_tokenizer(["<global-img>", *grid])
    processor = transformers.Idefics3Processor(images, tokenizer, 16, tiny_template("<image>"))
    rope = {
        "rope_type": "llama3",
        "rope_theta": 10000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    }
    ids = {
        "bos_token_id": None,
        "eos_token_id": processor.tokenizer.eos_token_id,
        "pad_token_id": 0,
    }
    config = transformers.Idefics3Config(
        vision_config={
            "hidden_size": 144,
            "num_attention_heads": 2,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "image_size": 64,
            "patch_size": 8,
        },
        text_config={
            "model_type": "llama",
            "vocab_size": len(processor.tokenizer),
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "max_position_embeddings": 2048,
            "rope_parameters": rope,
            **ids,
        },
        image_token_id=processor.image_token_id,
        scale_factor=2,
        tie_word_embeddings=True,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    randomise(model).save_pretrained(folder)
    processor.save_pretrained(folder)


def write_sizes(path):
    """Rows of width, height, longest edge, tile rows and tile columns, for 16-pixel tiles."""
    rng, rows = random.Random(0), []
    images = transformers.Idefics3ImageProcessorPil(max_image_size={"longest_edge": 16})
    for _ in range(300):
        width, height, edge = rng.randint(4, 400), rng.randint(4, 400), rng.randint(8, 100)
        picture = torch.zeros(3, height, width, dtype=torch.uint8).numpy()
        out = images(picture, size={"longest_edge": edge}, return_row_col_info=True)
        rows.append([width, height, edge, int(out["rows"][0][0]), int(out["cols"][0][0])])
    write(path, {"sizes": rows})


if __name__ == "__main__":
    write_sizes(DATA / "idefics3-sizes.json")
    save_tiny_idefics3(DATA / "tiny-idefics3")
    write_expected(DATA / "tiny-idefics3", DATA / "tiny-idefics3/expected.json")
    write_expected(SMOLVLM, DATA / "smolvlm.json")
