"""Seeded LoRA adapters in PEFT's format. The references are made from the same."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

REFERENCES = Path(__file__).parent / "data/lora"
DECODER = r".*(language_model|text_model)\..*"
ENCODERS = r"(?!.*(language_model|text_model)\.).*"
MERGER = r".*(merger|connector).*"
# The options of each adapter's config. Its seed is its place here.
ADAPTERS = {
    "all": {"r": 8, "lora_alpha": 16, "target_modules": ".*"},
    "decoder": {"r": 16, "lora_alpha": 16, "target_modules": DECODER},
    "encoders": {"r": 3, "lora_alpha": 6, "target_modules": ENCODERS},
    "merger": {"r": 2, "lora_alpha": 4, "target_modules": MERGER},
    "usual": {"r": 4, "lora_alpha": 8, "target_modules": r".*\.[qv]_proj"},
    "outputs": {"r": 1, "lora_alpha": 2, "target_modules": r".*\.(o|out|down)_proj"},
    "stabilised": {"r": 5, "lora_alpha": 3, "target_modules": DECODER, "use_rslora": True},
    "patterns": {
        "r": 2,
        "lora_alpha": 2,
        "target_modules": ".*",
        "rank_pattern": {"k_proj": 7, "qkv": 6},
        "alpha_pattern": {"v_proj": 5},
    },
}


def write_adapter(folder, name, modules, strength=0.2):
    """`modules` has the shape of each linear layer that may be adapted."""
    options = ADAPTERS[name]
    rng = np.random.default_rng(list(ADAPTERS).index(name))
    chosen = [module for module in modules if re.fullmatch(options["target_modules"], module)]
    factors = {}
    for module in chosen:
        outputs, inputs = modules[module]
        rank = options.get("rank_pattern", {}).get(module.rpartition(".")[2], options["r"])
        down = rng.standard_normal((rank, inputs), np.float32) * inputs**-0.5
        up = rng.standard_normal((outputs, rank), np.float32) * strength * rank**-0.5
        factors[f"base_model.model.{module}.lora_A.weight"] = down
        factors[f"base_model.model.{module}.lora_B.weight"] = up
    folder.mkdir(parents=True, exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", **options, "target_modules": "|".join(map(re.escape, chosen))}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_adapters(folder, base, names=None):
    """Those of a reference file, as `lora_modules`. Also PEFT's answers, by adapter and case."""
    answers = json.loads((REFERENCES / f"{base}.json").read_text())
    modules, strength = answers.pop("modules"), answers.pop("strength")
    paths = {
        name: write_adapter(folder / name, name, modules, strength) for name in names or answers
    }
    return paths, answers
