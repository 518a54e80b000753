"""As make_checkpoint_references.py, for adapters that are served side by side.

It writes tests/data/lora: each base's linear layers, and PEFT's answers with each seeded adapter.
"""

import json
import re
import tempfile
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from make_checkpoint_references import idefics3_processor
from make_family_references import CASES, without_video
from make_reference import DATA, SMOLVLM, generate, write
from safetensors.torch import load_file

from tests.lora_adapters import ADAPTERS, REFERENCES, write_adapter

AWQ = DATA / "quantised/qwen2-vl+awq"
LEFT_ALONE = re.compile(r".*(lm_head|shared_expert_gate)")


def load(base):
    return transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)


def qwen_processor(folder, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    processor = without_video(getattr(transformers, f"{family}Processor"))
    return processor(images, tokenizer, None, chat_template=tokenizer.chat_template)


def load_awq():
    """In float32. Its answers are checked against those that AutoAWQ's own reading gave."""

    def unpacked(words):
        return (words[..., None] >> 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]) & 15).flatten(1)

    tensors = load_file(AWQ / "model.safetensors")
    for stem in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        codes, zeros = (unpacked(tensors.pop(f"{stem}.{part}")) for part in ("qweight", "qzeros"))
        scales = tensors.pop(f"{stem}.scales").float()
        groups = torch.arange(len(codes)) * len(scales) // len(codes)
        tensors[f"{stem}.weight"] = ((codes - zeros[groups]) * scales[groups]).T.contiguous()
    config = transformers.AutoConfig.from_pretrained(AWQ)
    del config.quantization_config
    model = transformers.Qwen2VLForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32
    )
    found = generate(model, qwen_processor(AWQ, "Qwen2VL"), CASES["text"])
    expected = json.loads((AWQ / "expected.json").read_text())["text"]
    torch.testing.assert_close(found["logprobs"], expected["logprobs"], atol=2e-4, rtol=0)
    return model


def references(name, load_base, processor, adapters, cases, strength=0.2, **image_settings):
    modules = {
        path: list(module.weight.shape)
        for path, module in load_base().named_modules()
        if isinstance(module, torch.nn.Linear) and not LEFT_ALONE.fullmatch(path)
    }
    entries = {"modules": modules, "strength": strength}
    for adapter in adapters:
        with tempfile.TemporaryDirectory() as folder:
            write_adapter(Path(folder), adapter, modules, strength)
            model = peft.PeftModel.from_pretrained(load_base(), folder)
        assert all(each.any() for key, each in model.named_parameters() if "lora_B" in key)
        answers = {key: generate(model, processor, CASES[key], **image_settings) for key in cases}
        entries[adapter] = {
            key: {field: answer[field] for field in ("token_ids", "logprobs")}
            for key, answer in answers.items()
        }
    write(REFERENCES / f"{name}.json", entries)


if __name__ == "__main__":
    REFERENCES.mkdir(exist_ok=True)
    both = "text", "two_images"
    for tiny in ("qwen3-vl", "qwen3-vl-moe", "qwen3.5"):
        base = DATA / f"tiny-{tiny}"
        references(tiny, partial(load, base), qwen_processor(base, "Qwen3VL"), ADAPTERS, both)
    references(AWQ.name, load_awq, qwen_processor(AWQ, "Qwen2VL"), ADAPTERS, both)
    references(
        "smolvlm",
        partial(load, SMOLVLM),
        idefics3_processor(SMOLVLM),
        ["all", "usual"],
        ["one_image"],
        strength=0.05,
        size={"longest_edge": 512},
    )
