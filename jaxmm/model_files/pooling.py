"""Whether a model embeds or reranks, and how. Its sentence-transformers files say so."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers

from jaxmm.errors import ModelError, SettingsError
from jaxmm.model_files.folder import MODULES, ModelFolder, require
from jaxmm.model_files.overrides import SCORED_TOKENS, sections
from jaxmm.options.settings import Settings

_EMBEDDERS = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_RERANKER = ["Transformer", "LogitScore"]
_OLD_MODES = {"pooling_mode_mean_tokens": "mean", "pooling_mode_lasttoken": "lasttoken"}
_QWEN_INSTRUCTION = "Represent the user's input."  # the default of Qwen3-VL-Embedding's own code


class Pooling(NamedTuple):
    """How a model that writes no text makes its result. The defaults are `--runner pooling`'s."""

    takes_mean: bool = False  # of all the tokens' hidden states, and not only the last
    normalises: bool = True
    dimensions: int | None = None  # to which an embedding is cut, unless a request says otherwise
    scored_tokens: tuple[int, ...] = ()  # a reranker's token for yes, and then any for no
    is_probability: bool = True  # a score goes through the sigmoid
    context: int | None = None  # if it is shorter than the model's

    has_files: bool = False  # without them, text is taken as it is
    prompts: Mapping[str, str] = {}  # the instructions that the checkpoint names
    default_instruction: str = ""
    uses_template: bool = False
    declares_messages: bool = False  # and does not only pass for a chat model
    template_name: str | None = None  # if it is not the default one
    opens_reply: bool = False  # the template's add_generation_prompt

    @property
    def task(self) -> str:
        return "score" if self.scored_tokens else "embed"


def read_pooling(folder: ModelFolder, settings: Settings) -> Pooling | None:
    """None for a model that generates."""
    if settings.runner == "generate":
        return None
    pooling = _from_files(folder) if folder.modules() else None
    for section in sections(folder.read("config.json")):
        if SCORED_TOKENS in section:
            tokens = _named_tokens(folder, section[SCORED_TOKENS])
            if pooling is None or pooling.task != "score":
                pooling = Pooling(opens_reply=True)
            pooling = pooling._replace(scored_tokens=tokens)
    if pooling is None and settings.runner == "pooling":
        pooling = Pooling()
    if pooling and settings.speculation:
        raise SettingsError(f"{folder.name} writes no text, so it takes no --speculative-config.")
    return pooling


def _from_files(folder: ModelFolder) -> Pooling:
    modules = folder.modules()
    try:
        names = [re.sub(r"^sentence_transformers\..*\.", "", each["type"]) for each in modules]
        paths = [each["path"] for each in modules]
    except (TypeError, KeyError):
        raise ModelError(f"{MODULES} of {folder.name} does not list modules.") from None
    if names not in (*_EMBEDDERS, _RERANKER) or paths[0]:
        raise ModelError(
            f"{folder.name} has the sentence-transformers modules {', '.join(names):.200}. jaxmm "
            "implements a Transformer in the folder itself, followed by Pooling and perhaps "
            "Normalize, or by LogitScore."
        )
    config = folder.read(f"{paths[1]}/config.json")
    if not config:
        raise ModelError(f"{folder.name} has no {paths[1]!s:.80}/config.json.")
    pooling = _prompting(folder)
    if names == _RERANKER:
        return _reranker(folder, config, pooling)
    takes_mean = _mode(config) == "mean"
    if takes_mean and any(pooling.prompts.values()) and not pooling.uses_template:
        require("a mean", config, include_prompt=True)
    is_qwen = folder.read("config.json").get("model_type") == "qwen3_vl"
    if is_qwen and not _modalities(folder) and not pooling.default_instruction:
        pooling = pooling._replace(default_instruction=_QWEN_INSTRUCTION)
    return pooling._replace(takes_mean=takes_mean, normalises="Normalize" in names)


def _prompting(folder: ModelFolder) -> Pooling:
    about = folder.read("config_sentence_transformers.json")
    inputs = folder.read("sentence_bert_config.json")
    require("a tokenizer", inputs, do_lower_case=False)
    processing = dict(inputs.get("processing_kwargs") or {})
    template = dict(processing.pop("chat_template", None) or {})
    if others := {*processing, *template} - {"chat_template", "add_generation_prompt"}:
        raise ModelError(f"jaxmm does not implement {min(others)!r:.40} in processing_kwargs.")
    prompts = {name: text or "" for name, text in (about.get("prompts") or {}).items()}
    # Files that name no modalities are older than sentence-transformers' support for images. A
    # model with a tower was then prompted by its authors' code, as in a chat.
    modalities = _modalities(folder)
    is_chat = not modalities and "vision_config" in folder.read("config.json")
    return Pooling(
        dimensions=about.get("truncate_dim"),
        context=inputs.get("max_seq_length"),
        has_files=True,
        prompts=prompts,
        default_instruction=prompts.get(about.get("default_prompt_name"), ""),
        uses_template=is_chat or "message" in modalities,
        declares_messages="message" in modalities,
        template_name=template.get("chat_template"),
        opens_reply=template.get("add_generation_prompt", not modalities),
    )


def _modalities(folder: ModelFolder) -> list[str]:
    return list(folder.read("sentence_bert_config.json").get("modality_config") or ())


def _mode(config: Mapping[str, Any]) -> str:
    old = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
    modes = config.get("pooling_mode") or [_OLD_MODES.get(key, key) for key in old] or "mean"
    for mode in _OLD_MODES.values():
        if modes in (mode, [mode]):
            return mode
    raise ModelError(f"jaxmm pools by lasttoken or mean, and not by {modes!r:.80}.")


def _reranker(folder: ModelFolder, config: Mapping[str, Any], pooling: Pooling) -> Pooling:
    if _modalities(folder) and not pooling.declares_messages:
        raise ModelError("jaxmm does not implement a reranker that has no message modality.")
    yes, no = config.get("true_token_id", -1), config.get("false_token_id")
    tokens = (yes,) if no is None else (yes, no)
    if not all(isinstance(token, int) and token >= 0 for token in tokens):
        raise ModelError(f"The LogitScore module of {folder.name} does not give its tokens' ids.")
    activation = folder.read("config_sentence_transformers.json").get("activation_fn")
    name = str(activation or "Sigmoid").rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise ModelError(f"jaxmm does not implement the activation_fn {activation!r:.80}.")
    return pooling._replace(scored_tokens=tokens, is_probability=name == "Sigmoid")


def _named_tokens(folder: ModelFolder, names: Any) -> tuple[int, ...]:
    """vLLM lists the token for no first."""
    is_pair = isinstance(names, list) and len(names) == 2
    if not is_pair or not all(isinstance(name, str) for name in names):
        raise ModelError(f'{SCORED_TOKENS} is like ["no", "yes"], not {names!r:.80}.')
    if not folder.fetch_tokenizer():
        return 1, 0  # only a plan or dummy weights can do without a tokenizer
    try:
        words = tokenizers.Tokenizer.from_file(str(folder.tokenizer_files.path / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"Cannot read tokenizer.json of {folder.name}: {error}") from error
    no, yes = map(words.token_to_id, names)
    if no is None or yes is None:
        raise ModelError(f"{SCORED_TOKENS} is {names!r:.80}, which are not one token each.")
    return yes, no
