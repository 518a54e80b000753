"""The supported families, and a model of one of them built without its weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmm.errors import ModelError, SettingsError
from jaxmm.media.kinds import KINDS
from jaxmm.media.parts import IMAGE
from jaxmm.media.processor import VISION, CropSizes, ImageSizing
from jaxmm.media.processors import Processors
from jaxmm.model_files.adapters import slots_and_rank
from jaxmm.model_files.folder import MANIFEST, ModelFolder
from jaxmm.model_files.pooling import read_pooling
from jaxmm.models.adapter_layout import AdapterLayout
from jaxmm.models.base import Model
from jaxmm.models.draft import DraftLayer, require_draft_layer
from jaxmm.models.gemma.model import Gemma3, Gemma4, Gemma4Unified, GemmaText
from jaxmm.models.glm.model import Glm
from jaxmm.models.idefics3.model import Idefics3
from jaxmm.models.internvl.model import InternVL
from jaxmm.models.matrix import quantised_matrices
from jaxmm.models.mistral3.model import Mistral3
from jaxmm.models.paddleocr.model import PaddleOCR
from jaxmm.models.phi3_vision.model import Phi3Vision
from jaxmm.models.qwen.qwen2_vl import Qwen2VL
from jaxmm.models.qwen.qwen3_vl import Qwen3Omni, Qwen3VL
from jaxmm.models.schemes.precision import read_precision
from jaxmm.models.text_only import TextOnly
from jaxmm.models.weights import Scope, Weight
from jaxmm.options.settings import Settings

FAMILIES: dict[str, type[Model]] = {  # by config.json's model_type
    "gemma3": Gemma3,
    "gemma3_text": GemmaText,
    "gemma4": Gemma4,
    "gemma4_text": GemmaText,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": GemmaText,
    "glm4v": Glm,
    "glm46v": Glm,
    "glm_ocr": Glm,
    "idefics3": Idefics3,
    "internvl": InternVL,
    "internvl_chat": InternVL,
    "lighton_ocr": Mistral3,
    "llama": TextOnly,
    "mistral3": Mistral3,
    "paddleocr_vl": PaddleOCR,
    "phi3": TextOnly,
    "phi3_v": Phi3Vision,
    "qwen2": TextOnly,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen2VL,
    "qwen3": TextOnly,
    "qwen3_moe": TextOnly,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen3_omni_moe": Qwen3Omni,
    "qwen3_omni_moe_thinker": Qwen3Omni,
    "qwen3_5": Qwen3VL,
    "qwen3_5_moe": Qwen3VL,
    "qwen3_5_text": TextOnly,
    "qwen3_5_moe_text": TextOnly,
    "smolvlm": Idefics3,
}
_KNOWN_AS = (
    "Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3-Omni, Qwen3.5 and its successors, InternVL 2 to 3.5, "
    "SmolVLM, SmolVLM2, Idefics3, Phi-3-vision, GLM-4.1V, GLM-4.6V-Flash, GLM-OCR, PaddleOCR-VL, "
    "Mistral 3, Ministral 3, LightOnOCR, Gemma 3 and Gemma 4; and for text alone Llama, Qwen2, "
    "Qwen2.5, Qwen3, Qwen3.5, Phi-3, Gemma 3 and Gemma 4"
)
_DRAFT_MODELS = ("gemma4_assistant", "gemma4_unified_assistant")
_BEYOND_FLOAT16 = ("gemma3", "gemma3_text")  # whose activations overflow it
_OPTIONAL_KINDS = [kind for kind in KINDS if kind != IMAGE]  # a limit of 0 leaves out their weights


class Blueprint:
    """A model's structure and shapes. Its weights travel apart, as a flat list of arrays."""

    def __init__(self, folder: ModelFolder, settings: Settings) -> None:
        family = _family(folder)
        self.folder = folder
        self.dtype = jnp.dtype(_dtype(folder, settings.dtype))
        self.devices = settings.tensor_parallel_size
        self.precision = read_precision(folder, settings)
        self.settings = settings
        self.family_processors = family.processors(folder)  # which shape its prompts, in use or not
        self.processors = _in_use(self.family_processors, folder, settings)
        self.encoders = self.processors.by_encoder
        self.speculation = settings.speculation
        self.pooling = read_pooling(folder, settings)
        self.model = nnx.eval_shape(lambda: self._build(family))
        self._matrices = [matrix for _, matrix in quantised_matrices(self.model)]
        self._graph, state = nnx.split(self.model)
        self._tree: Any = jax.tree.structure(state)

        self.names: list[str] = []  # of the parameters; the keys of converted checkpoints
        self.weights: list[Weight] = []
        self.tensors: dict[str, tuple[int, ...]] = {}  # the shapes that the checkpoint must hold
        for path, weight in jax.tree.leaves_with_path(state, lambda x: isinstance(x, Weight)):
            self.names.append(jax.tree_util.keystr(path, simple=True, separator="-"))
            self.weights.append(weight)
            self.tensors.update(weight.source.tensors)

        self.precision.check_name(settings.quantization, self.weight_kinds, folder.name)
        self._check_devices()
        self.caches, _, self.paging = self.model.decoder.kv_layout(self.devices)
        self.has_spans = self.processors.have_spans
        room = slots_and_rank(settings)
        self.adapters = AdapterLayout(self.model, *room, self.devices) if room else None
        self._variants = {_variant_key(settings): self}

    def variant(self, settings: Settings) -> "Blueprint":
        """The same model under other settings. Each is built once, as that takes seconds."""
        key = _variant_key(settings)
        if key not in self._variants:
            self._variants[key] = Blueprint(self.folder, settings)
        return self._variants[key]

    @property
    def device_counts(self) -> list[int]:
        """The tensor-parallel sizes that work."""
        counts = self.model.decoder.spec.device_counts
        return [n for n in counts if all(matrix.divides_among(n) for matrix in self._matrices)]

    @property
    def weight_kinds(self) -> list[str]:
        """Those of its quantised matrices."""
        return sorted({matrix.type.format.kind for matrix in self._matrices})

    def crop_sizes(self, sizing: ImageSizing) -> dict[str, CropSizes]:
        """Of each encoder, when images have this sizing."""
        if self.processors.image is None:
            return {}
        largest = self.processors.image.largest(sizing)
        return {name: processor.crop_sizes(largest) for name, processor in self.encoders.items()}

    @property
    def adapter_slots(self) -> int:
        return self.adapters.slots if self.adapters else 0

    def with_weights(self, arrays: Sequence[Any], adapter_pools: Sequence[Any] = ()) -> Model:
        """The model with `arrays` as its parameters. Only tracing calls this."""
        model = nnx.merge(self._graph, self._tree.unflatten(arrays))
        if self.adapters and adapter_pools:
            self.adapters.attach(model, adapter_pools)
        return model

    def _build(self, family: type[Model]) -> Model:
        scope = Scope(self.dtype, precision=self.precision)
        model = family(scope, self.folder, self.processors)
        if self.pooling:
            model.decoder.keep_only_rows(scope, self.pooling.scored_tokens)
        if self.speculation and self.speculation.method == "mtp":
            require_draft_layer(self.folder)
            model.decoder.draft = DraftLayer(scope / "mtp", model.decoder.spec)
        return model

    def _check_devices(self) -> None:
        if self.devices in self.device_counts:
            return
        fault = "does not divide the heads"
        if self.devices in self.model.decoder.spec.device_counts:
            fault = "would cut a group of quantised weights"
        raise SettingsError(
            f"--tensor-parallel-size {self.devices} {fault} of {self.folder.name}. "
            f"It can be {', '.join(map(str, self.device_counts))}."
        )


def has_spans(folder: ModelFolder) -> bool:
    """As a blueprint's, but with no model built."""
    return _family(folder).processors(folder).have_spans


def _variant_key(settings: Settings) -> tuple[object, ...]:
    """All that a blueprint takes from the settings."""
    precision = settings.dtype, settings.quantization, settings.kv_cache_dtype
    media = [settings.max_parts.get(kind) == 0 for kind in _OPTIONAL_KINDS]
    others = settings.language_model_only, settings.tensor_parallel_size, settings.speculation
    return (*precision, *media, *others, settings.runner)


def _in_use(processors: Processors, folder: ModelFolder, settings: Settings) -> Processors:
    """Less those that the settings switch off, and those that a converted checkpoint lacks."""
    if settings.language_model_only:
        return Processors(why_not=dict.fromkeys(processors.by_kind, "--language-model-only is set"))
    manifest = folder.read(MANIFEST)
    off = {}
    for kind in _OPTIONAL_KINDS:
        if settings.max_parts.get(kind) == 0:
            off[kind] = f"--limit-mm-per-prompt has {kind}=0"
        elif manifest and kind in processors.by_encoder.keys() - manifest.get("encoders", [VISION]):
            off[kind] = (
                f"the checkpoint was converted without the weights for {kind}. Run jaxmm convert "
                "on the original model again"
            )
    return processors.without(off)


def _family(folder: ModelFolder) -> type[Model]:
    config = folder.read("config.json")
    kind = config.get("model_type")
    if kind in _DRAFT_MODELS:
        raise ModelError(
            f"{folder.name} is Gemma 4's separate draft model ({kind}), which jaxmm does not "
            "support. Run the model that it drafts for, with ngram drafts if you like."
        )
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ModelError(
            f"{folder.name} has the architecture {config.get('architectures')} (model_type "
            f"{kind!r}), which jaxmm does not support. It runs {_KNOWN_AS}."
        )
    return FAMILIES[kind]


def _dtype(folder: ModelFolder, asked: str) -> str:
    """For auto, the 16-bit type that suits the checkpoint."""
    config = folder.read("config.json")
    overflows = config["model_type"] in _BEYOND_FLOAT16
    if overflows and asked == "float16":
        raise SettingsError("Gemma 3's activations overflow --dtype float16. Use bfloat16.")
    if asked != "auto":
        return asked
    stored = config.get("dtype") or config.get("torch_dtype")
    return "float16" if stored == "float16" and not overflows else "bfloat16"
