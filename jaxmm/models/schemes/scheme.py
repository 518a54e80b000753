"""What every method's config is read into."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn

from jaxmm.errors import ModelError
from jaxmm.ops.kernel import WeightFormat

_SUPPORTED = (
    "It loads FP8 (fp8, compressed-tensors, modelopt), int4 (compressed-tensors, awq, gptq) and "
    "NVFP4 (compressed-tensors, modelopt)."
)
_LEAST_GROUP = 16
# Where decoders' layers have lain, in one family or version of transformers or another.
_DECODER_PREFIXES = (
    "model",
    "model.language_model",
    "model.text_model",
    "language_model.model",
    "thinker.model",
)
_IN_DECODER = re.compile(rf"(?:{'|'.join(map(re.escape, _DECODER_PREFIXES))})\.(layers\..*)")
_HEADS = ("lm_head", "language_model.lm_head", "thinker.lm_head")


class Encoding(NamedTuple):
    """How a checkpoint stores one matrix. `loading/codecs.py` reads each method's tensors."""

    method: Literal["fp8", "compressed-tensors", "modelopt", "awq", "gptq", "gptq_v2"]
    format: WeightFormat
    per_tensor: bool = False  # it has one scale, which every row gets
    symmetric: bool = False  # its int4 codes all have the same zero point, the middle one
    ordered: bool = False  # a tensor says which group each input is in


# The spellings of one module's name -> its encoding, or None if the config leaves it alone.
type EncodingOf = Callable[[list[str]], Encoding | None]


class Scheme(NamedTuple):
    method: str  # as config.json's quant_method spells it
    match: EncodingOf
    static_inputs: bool = False  # it has calibrated scales for activations
    fp8_kv: bool = False  # it was calibrated for an FP8 KV cache

    def encoding(self, tensor_name: str) -> Encoding | None:
        """Of a weight. The first expert stands for all those of its layer."""
        return self.match(spellings(tensor_name.removesuffix(".weight")))


def spellings(module: str) -> list[str]:
    """A config names modules as its writer did, which need not be as the tensors are named."""
    if module in _HEADS:
        return list(_HEADS)
    in_decoder = _IN_DECODER.fullmatch(module)
    if not in_decoder:
        bare = module.removeprefix("model.")
        return [bare, f"model.{bare}", f"thinker.{bare}"]
    tails = [in_decoder[1]]
    if fused := re.fullmatch(r"(.*\.experts)\.(gate|down)(?:_up)?_proj", in_decoder[1]):
        tails += [fused[1], f"{fused[1]}.0.{fused[2]}_proj"]
    return [f"{prefix}.{tail}" for prefix in _DECODER_PREFIXES for tail in tails]


def is_head(names: list[str]) -> bool:
    return "lm_head" in names


def listed(config: Mapping[str, Any], *keys: str) -> list[str]:
    """The names under any of these keys."""
    names = []
    for key in keys:
        found = config.get(key) or []
        if not isinstance(found, list) or not all(isinstance(name, str) for name in found):
            raise TypeError(f"{key} must be a list of names")
        names += found
    return names


def any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """One expression for several. With none, it matches nothing."""
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")


def refuse(what: str) -> NoReturn:
    raise ModelError(f"jaxmm cannot load weights that are quantised with {what}. {_SUPPORTED}")


def require_keys(method: str, config: Mapping[str, Any], **implemented: Any) -> None:
    """Refuses a key that is set to anything but the one value that jaxmm implements."""
    for key, value in implemented.items():
        if config.get(key) not in (None, value):
            refuse(f"{method}'s {key} {config[key]!r:.80}")


def checked_group(method: str, size: Any) -> int:
    """The inputs that share a scale. Configs write -1 for all of them, and jaxmm 0."""
    if size == -1:
        return 0
    if not isinstance(size, int) or size < _LEAST_GROUP or size.bit_count() != 1:
        refuse(
            f"{method}'s groups of {size!r:.40}, which is not a power of two from {_LEAST_GROUP}"
        )
    return size


def fp8_blocks(method: str, block: Any, fp8_inputs: bool) -> WeightFormat:
    rows, columns = block
    shared_by = 1 if rows == 1 else checked_group(method, rows)
    return WeightFormat("fp8", checked_group(method, columns), shared_by, fp8_inputs=fp8_inputs)
