"""Reads the prompts that vLLM's `generate` takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmm.errors import RequestError
from jaxmm.params import RawPrompt
from jaxmm.reply import Reply

_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "multi_modal_uuids")
_OPTIONS = ("mm_processor_kwargs", "cache_salt")  # which vLLM takes for each prompt
# vLLM's keywords of a call, which scripts often pass as None.
_LACKING = {
    "chat_template": "Give it to the engine, as chat_template=",
    "tokenization_kwargs": "Pass token ids instead",
}


def without_vllm_keywords(options: Mapping[str, Any]) -> dict[str, Any]:
    for name, advice in _LACKING.items():
        if options.get(name) is not None:
            raise RequestError(f"jaxmm does not support {name} in a call. {advice}.")
    return {name: value for name, value in options.items() if name not in _LACKING}


def raw_prompts(given: Any) -> tuple[list[RawPrompt], dict[str, Any]]:
    """The prompts, and the call's options that they set."""
    is_list = isinstance(given, list | tuple) and not (given and isinstance(given[0], int))
    prompts = list(given) if is_list else [given]
    options = [
        {key: each[key] for key in _OPTIONS if key in each} if isinstance(each, Mapping) else {}
        for each in prompts
    ]
    if any(each != options[0] for each in options):
        raise RequestError(f"The prompts of one call must agree in {' and '.join(_OPTIONS)}.")
    return [_raw(each) for each in prompts], options[0] if options else {}


def with_prompts(replies: list[Reply], prompts: list[RawPrompt]) -> list[Reply]:
    """vLLM's replies carry their prompts' text."""
    for reply, prompt in zip(replies, prompts, strict=True):
        if isinstance(reply, Reply) and isinstance(prompt.text, str):
            reply.prompt = prompt.text
    return replies


def _raw(prompt: Any) -> RawPrompt:
    if isinstance(prompt, RawPrompt):
        return prompt
    if not isinstance(prompt, Mapping):
        return RawPrompt(prompt)
    if unknown := prompt.keys() - {*_KEYS, *_OPTIONS}:
        raise RequestError(f"A prompt takes {', '.join(_KEYS + _OPTIONS)}, not {min(unknown)}.")
    media = prompt.get("multi_modal_data") or {}
    if not isinstance(media, Mapping) or media.keys() - {"image", "video"}:
        raise RequestError("multi_modal_data takes image and video. Send audio through chat.")
    images = media.get("image", [])
    videos = media.get("video", [])
    if not isinstance(videos, list) or not all(map(_is_whole_video, videos)):
        videos = [videos]
    text: Any = prompt.get("prompt_token_ids") or prompt.get("prompt")
    return RawPrompt(
        text,
        images if isinstance(images, list | tuple) else [images],
        videos=[_video(each) for each in videos],
    )


def _is_whole_video(item: Any) -> bool:
    """A list may also be the frames of one."""
    return isinstance(item, list | tuple | str | bytes) or getattr(item, "ndim", 0) == 4


def _video(given: Any) -> dict[str, Any]:
    """From frames that are already sampled, alone or beside the metadata of their source."""
    has_metadata = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)
    frames = given[0] if has_metadata else given
    metadata: Mapping[str, Any] = given[1] if has_metadata else {}
    if getattr(frames, "ndim", 0) == 4:
        frames = np.asarray(frames)
        if frames.shape[1] == 3 and frames.shape[3] != 3:  # as qwen-vl-utils gives them
            frames = frames.transpose(0, 2, 3, 1).round().clip(0, 255).astype(np.uint8)
    if metadata.get("do_sample_frames"):
        raise RequestError("A video's metadata sets do_sample_frames. Give its file to sample it.")
    indices = list(metadata.get("frames_indices", ()))
    rate = metadata.get("fps")
    if rate and len(indices) > 1 and indices[-1] > indices[0]:
        rate *= (len(indices) - 1) / float(indices[-1] - indices[0])
    return {"video": frames, "sample_fps": rate}
