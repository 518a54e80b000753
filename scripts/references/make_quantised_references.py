"""Writes tests/data/quantised: a tiny checkpoint in each format, and what its weights answer.

Each format's own library quantises the matrices and reads them back, and transformers runs the
result in float32. Beside make_reference.py's packages it needs gptqmodel, autoawq, nvidia-modelopt
and compressed-tensors 0.13, since later versions of that no longer write an activation order. Run
it with TORCHDYNAMO_DISABLE=1.

Each takes its tokenizer and image settings from the tiny model that its name starts with.
"""

import json
import re
import shutil
import zlib

import quantisers
import torch
import transformers
from make_family_references import CASES, without_video
from make_reference import DATA, fp8_kv, generate, randomise, write
from safetensors.torch import save_file

GROUP = 32
# Widths that are whole groups. The dense MLP's three groups do not divide between two devices.
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 64}
SMALL_TOWER = {"hidden_size": 32, "intermediate_size": 32}
CHANGES = {
    "idefics3": ({}, SMALL_TOWER),
    "internvl-odd": ({}, {}),
    "qwen2-vl": ({"num_hidden_layers": 1, "intermediate_size": 96}, {"embed_dim": 32}),
    "qwen3-vl-moe": (EXPERTS, {}),
    "qwen3.5-moe": ({**EXPERTS, "shared_expert_intermediate_size": 32}, {}),
}
SPECIAL = re.compile(r"lm_head|visual|vision|projector|connector|in_proj_[ab]|shared_expert_gate")


def tiny_model(base):
    config = transformers.AutoConfig.from_pretrained(DATA / f"tiny-{base}")
    for section, changes in zip(
        (config.text_config, config.vision_config), CHANGES[base], strict=True
    ):
        section.update(changes)
    if base == "qwen2-vl":
        config.text_config.layer_types = ["full_attention"]
    torch.manual_seed(0)
    build = transformers.AutoModelForImageTextToText.from_config
    weights = randomise(build(config)).state_dict()
    model = build(config, dtype=torch.float32)  # anew, as the first has rounded its rotary table
    model.load_state_dict(weights)
    return model


def tiny_processor(base):
    folder = DATA / f"tiny-{base}"
    if base == "idefics3":
        processor = transformers.AutoProcessor.from_pretrained(folder)
        processor.image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        return processor
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if base.startswith("internvl"):
        images = transformers.GotOcr2ImageProcessorPil.from_pretrained(folder)
        processor = without_video(transformers.InternVLProcessor)
        return processor(images, tokenizer, None, 9, tokenizer.chat_template)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    family = "Qwen3VL" if base.startswith("qwen3") else "Qwen2VL"
    processor = without_video(getattr(transformers, f"{family}Processor"))
    return processor(images, tokenizer, None, chat_template=tokenizer.chat_template)


def matrices(model):
    """By module name, a view of every linear layer's weight and of every expert's."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            yield name, module.weight.data
        elif name.endswith(".experts"):
            for index, (gate_up, down) in enumerate(
                zip(module.gate_up_proj.data, module.down_proj.data, strict=True)
            ):
                gate, up = gate_up.chunk(2)
                for part, weight in (("gate", gate), ("up", up), ("down", down)):
                    yield f"{name}.{index}.{part}_proj", weight


def input_seed(name):
    """The same for modules that take the same input."""
    shared = re.sub(r"\.([qkv]_proj|gate_proj|up_proj|in_proj_\w+)$", "", name)
    return zlib.crc32(shared.encode())


def save(base, suffix, quantise, config, edit=None, modelopt=None):
    """`quantise(name, weight)` is None for a module that is left alone.

    `config` is given the names of those.
    """
    model = tiny_model(base)
    tensors = {k: v.bfloat16() for k, v in model.state_dict().items() if ".experts." not in k}
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del tensors["lm_head.weight"]
    left_alone = []
    for name, weight in matrices(model):
        if result := quantise(name, weight.clone()):
            tensors.pop(f"{name}.weight", None)
            tensors |= {f"{name}.{key}": value for key, value in result[0].items()}
            weight.copy_(result[1])
        else:
            left_alone.append(name)
    if edit:
        tensors = edit(tensors)

    folder = DATA / "quantised" / f"{base}+{suffix}"
    own = shutil.ignore_patterns("penalties.json")
    shutil.copytree(DATA / f"tiny-{base}", folder, ignore=own, dirs_exist_ok=True)
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    settings = json.loads(model.config.to_json_string()) | {"dtype": "bfloat16"}
    if modelopt:
        (folder / "hf_quant_config.json").write_text(
            json.dumps({"quantization": config(left_alone)})
        )
    else:
        settings["quantization_config"] = config(left_alone)
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    processor = tiny_processor(base)
    sizes = {"size": {"longest_edge": 64}} if base == "idefics3" else {}
    cases = {key: generate(model.eval(), processor, parts, **sizes) for key, parts in CASES.items()}
    write(folder / "expected.json", cases)
    return folder, model, processor


def in_decoder(quantise):
    return lambda name, weight: None if SPECIAL.search(name) else quantise(name, weight)


def fused_and_transposed(tensors):
    """The experts as Qwen3-VL-30B-A3B's FP8 checkpoint has them."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for stem in {name.split(".experts.")[0] for name in tensors.keys() - result.keys()}:
        for fused, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
            for suffix, key in (("", "weight"), ("_scale_inv", "weight_scale_inv")):
                experts = [
                    torch.cat([tensors[f"{stem}.experts.{e}.{part}_proj.{key}"] for part in parts])
                    for e in range(EXPERTS["num_experts"])
                ]
                result[f"{stem}.experts.{fused}_proj{suffix}"] = torch.stack(experts).mT
    return result


def save_fp8():
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [GROUP, GROUP]}

    def blocks(scale_dtype):
        return in_decoder(lambda _, w: quantisers.block_fp8(w, (GROUP, GROUP), scale_dtype))

    # `mlp.gate` is the router, and must not catch `mlp.gate_proj`.
    routers = [f"model.language_model.layers.{index}.mlp.gate" for index in range(3)]
    save(
        "qwen3.5-moe",
        "fp8",
        blocks(torch.bfloat16),
        lambda names: config | {"modules_to_not_convert": names + routers},
    )
    # A square matrix would not show that it is transposed.
    CHANGES["qwen3-vl-moe"] = ({**EXPERTS, "moe_intermediate_size": 96}, {})
    save(
        "qwen3-vl-moe",
        "fp8",
        blocks(torch.float32),
        lambda names: config | {"ignored_layers": names + routers},
        fused_and_transposed,
    )
    CHANGES["qwen3-vl-moe"] = (EXPERTS, {})


def compressed_config(packing, groups, **more):
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed", **more}
    config["config_groups"] = {f"group_{index}": group for index, group in enumerate(groups)}
    return lambda names: config | {"format": packing, "ignore": names}


def save_compressed_tensors():
    fp8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
    per_tensor = fp8 | {"strategy": "tensor"}
    tokens = fp8 | {"strategy": "token", "dynamic": True}

    def fp8_everywhere(name, weight):
        """The tower too. One layer's values are left alone, though its queries and keys are not."""
        if name == "lm_head" or name.endswith("text_model.layers.1.self_attn.v_proj"):
            return None
        return quantisers.compressed_tensors(weight, per_tensor if "self_attn" in name else fp8)

    groups = [
        {"targets": ["Linear"], "weights": fp8, "input_activations": tokens},
        {"targets": ["re:.*self_attn"], "weights": per_tensor, "input_activations": tokens},
    ]
    save("idefics3", "compressed-fp8", fp8_everywhere, compressed_config("float-quantized", groups))

    int4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
    int4 |= {"symmetric": False, "actorder": "group"}

    def int4_with_head(name, weight):
        if SPECIAL.search(name) and not re.search("lm_head|in_proj", name):
            return None
        return quantisers.compressed_tensors(weight, int4, input_seed(name))

    groups = [{"targets": ["Linear"], "weights": int4}]
    save(
        "qwen3.5-moe",
        "compressed-int4",
        int4_with_head,
        compressed_config("pack-quantized", groups),
    )

    nvfp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    nvfp4["scale_dtype"] = "torch.float8_e4m3fn"
    groups = [{"targets": ["Linear"], "weights": nvfp4, "input_activations": nvfp4}]
    folder, model, processor = save(
        "internvl-odd",
        "compressed-nvfp4",
        in_decoder(lambda _, weight: quantisers.compressed_tensors(weight, nvfp4)),
        compressed_config("nvfp4-pack-quantized", groups, kv_cache_scheme=per_tensor),
        lambda tensors: tensors | kv_scales("model.language_model.layers.{0}.self_attn.{1}_scale"),
    )
    with fp8_kv(lambda part, layer: KV_SCALES[part] * (layer + 1)):
        cases = {key: generate(model, processor, parts) for key, parts in CASES.items()}
    write(folder / "expected-fp8-kv.json", cases)


# So small that the largest keys and values saturate, which shows whether they were used.
KV_SCALES = {"k": 2.0**-8, "v": 3 * 2.0**-9}


def kv_scales(pattern, layers=(0, 1, 2)):
    return {
        pattern.format(layer, part): torch.tensor([scale * (layer + 1)])
        for layer in layers
        for part, scale in KV_SCALES.items()
    }


def save_awq_and_gptq():
    def as_in_2024(tensors):
        renames = ("model.language_model.", "model."), ("model.visual.", "visual.")
        return {name.replace(*renames[0]).replace(*renames[1]): t for name, t in tensors.items()}

    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    config |= {"zero_point": True, "modules_to_not_convert": ["visual"]}
    awq = in_decoder(lambda _, weight: quantisers.awq(weight, GROUP))
    save("qwen2-vl", "awq", awq, lambda _: config, as_in_2024)

    gptq = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
    save(
        "qwen3-vl-moe",
        "gptq",
        in_decoder(lambda name, weight: quantisers.gptq(weight, GROUP, False, input_seed(name))),
        lambda _: gptq | {"sym": False, "desc_act": True, "checkpoint_format": "gptq"},
    )

    def by_rule(name, weight):
        if "layers.0.self_attn" in name:
            return None
        return quantisers.gptq(weight, 64 if "o_proj" in name else GROUP, True, version=2)

    rules = {r"+:.*\.o_proj": {"group_size": 64}, r"-:model\.layers\.0\.self_attn": {}}
    config_v2 = gptq | {"sym": True, "desc_act": False, "format": "gptq_v2", "dynamic": rules}
    save("internvl-odd", "gptq-v2", in_decoder(by_rule), lambda _: config_v2)


def save_modelopt():
    """As NVIDIA's Qwen3.6: FP8 attention, and NVFP4 for the experts and the head."""
    layers = {}

    def mixed(name, weight):
        if SPECIAL.search(name) and name != "lm_head":
            return None
        module = re.sub(r"(?<=\.experts)\..*", "", name)
        if "attn" in name:
            layers[module] = {"quant_algo": "FP8"}
            return quantisers.modelopt_fp8(weight)
        layers[module] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        return quantisers.modelopt_nvfp4(weight)

    config = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8"}
    scales = kv_scales("model.language_model.layers.{0}.self_attn.{1}_proj.{1}_scale", [1])
    save(
        "qwen3.5-moe",
        "modelopt",
        mixed,
        lambda _: config | {"quantized_layers": layers, "exclude_modules": ["mtp*"]},
        lambda tensors: tensors | scales,
        modelopt=True,
    )


if __name__ == "__main__":
    save_fp8()
    save_compressed_tensors()
    save_awq_and_gptq()
    save_modelopt()
