"""Merges a LoRA adapter in PEFT's format into a checkpoint's tensors, as each is read."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxmm.errors import ModelError
from jaxmm.loading.stored import FLOAT_TYPES, Stored, stored_tensors
from jaxmm.model_files.folder import ADAPTER_CONFIG, ModelFolder, adapter_weights

logger = logging.getLogger("jaxmm")

_FACTOR = re.compile(r"(?P<module>.*)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.weight)?")
# Each of these changes what the adapter computes. So may any other "use_*" or "*_config".
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "fan_in_fan_out",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
)
_HARMLESS = ("use_rslora", "eva_config")
# The other ways to start an adapter also change its base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

# The sides A and B of each module, by its name and whether it is an embedding.
type FactorPairs = dict[tuple[str, bool], dict[str, Stored]]


def check_adapter(folder: ModelFolder) -> None:
    if folder.adapter is None:
        return
    refuse_variants(folder.read(ADAPTER_CONFIG), folder.adapter.name)
    if folder.has_weights_beside_its_adapter:
        logger.warning(
            f"{folder.name} holds both weights and an adapter, which is merged into them. If they "
            f"have it merged already, remove {ADAPTER_CONFIG}, or it is applied twice."
        )


def refuse_variants(config: Mapping[str, Any], name: str) -> None:
    """Refuses, from its config alone, an adapter that is not plain LoRA."""
    refused = {}
    if config.get("peft_type") != "LORA":
        refused["peft_type"] = config.get("peft_type")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused["init_lora_weights"] = config["init_lora_weights"]
    for key, value in config.items():
        is_variant = key in _UNMERGEABLE or key.startswith("use_") or key.endswith("_config")
        if value and is_variant and key not in _HARMLESS:
            refused[key] = value
    if refused:
        options = ", ".join(f"{key} {value!r:.40}" for key, value in refused.items())
        raise ModelError(
            f"jaxmm takes only plain LoRA, and the adapter {name} has {options}. "
            "Merge it with PEFT's merge_and_unload, and give jaxmm the result."
        )


def factor_pairs(file: Path, where: str) -> tuple[FactorPairs, dict[str, Stored]]:
    """Also the modules that were saved whole and the trained biases, by their names."""
    pairs: FactorPairs = {}
    whole = {}
    for stored in stored_tensors([file]):
        name = stored.name.removeprefix("base_model.model.")
        if match := _FACTOR.fullmatch(name):
            key = match["module"], bool(match["embedding"])
            pairs.setdefault(key, {})[match["side"]] = stored
        else:
            whole[name.replace(".base_layer.", ".")] = stored
    for (module, _), pair in pairs.items():
        if len(pair) != 2:
            raise ModelError(f"{where} has only one of the two factors of {module}.")
    return pairs, whole


def merge_adapter(
    found: dict[str, Stored], folder: ModelFolder, canonical_name: Callable[[str], str]
) -> None:
    """Changes `found`, which has the base's tensors by their canonical names."""
    assert folder.adapter
    config = folder.read(ADAPTER_CONFIG)
    where = f"The adapter {folder.adapter_name}"
    factors, whole = factor_pairs(adapter_weights(folder.adapter), where)
    for name, stored in whole.items():
        _base_tensor(found, canonical_name(name), where)
        found[canonical_name(name)] = stored

    for (module, is_embedding), pair in factors.items():
        name = canonical_name(f"{module}.weight")
        base = _base_tensor(found, name, where)
        rank = pair["A"].shape[0]
        shape = pair["B"].shape[0], math.prod(pair["A"].shape[1:])
        if is_embedding:
            shape = shape[::-1]
        if shape != (base.shape[0], math.prod(base.shape[1:])) or pair["B"].shape[1] != rank:
            raise ModelError(
                f"{where} has {module} of shape {shape}, and the model of {base.shape}. "
                "It was trained on another model."
            )
        scale = lora_scale(config, module, rank, where)
        found[name] = base._replace(read=partial(_merged, base, pair, scale, is_embedding))


def _base_tensor(found: Mapping[str, Stored], name: str, where: str) -> Stored:
    stored = found.get(name)
    is_packed = any(
        name.removesuffix("weight") + end in found for end in ("qweight", "weight_packed")
    )
    if is_packed or (stored and stored.dtype not in FLOAT_TYPES):
        raise ModelError(
            f"{where} changes {name}, which is quantised. Give it the unquantised model, with "
            "--quantization fp8 or int4 if you like."
        )
    if stored is None:
        raise ModelError(f"{where} changes {name}, which the model does not have.")
    return stored


def lora_scale(config: Mapping[str, Any], module: str, rank: int, where: str) -> float:
    """The rank is the factors' own, so `rank_pattern` need not be read."""
    try:
        patterns = config.get("alpha_pattern") or {}
        matching = (key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = patterns.get(next(matching, None), config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (AttributeError, TypeError, ZeroDivisionError, re.error) as error:
        raise ModelError(f"{where} has no valid lora_alpha or alpha_pattern: {error}") from error


def _merged(
    base: Stored, pair: Mapping[str, Stored], scale: float, is_embedding: bool
) -> np.ndarray:
    down, up = (pair[side].read_array().astype(np.float32) for side in "AB")
    change = scale * up.reshape(len(up), -1) @ down.reshape(len(down), -1)
    return base.read_array() + (change.T if is_embedding else change).reshape(base.shape)
