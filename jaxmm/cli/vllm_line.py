"""Rewrites a `vllm serve` command line as one for `jaxmm serve`."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from typer.core import TyperCommand

from jaxmm.errors import SettingsError
from jaxmm.options import vllm_options
from jaxmm.options.settings import Settings, media_limits

_SHORT = {
    "-ac": "attention-config",
    "-cc": "compilation-config",
    "-dcp": "decode-context-parallel-size",
    "-dp": "data-parallel-size",
    "-ep": "enable-expert-parallel",
    "-n": "nnodes",
    "-O": "optimization-level",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-r": "node-rank",
    "-sc": "speculative-config",
    "-tp": "tensor-parallel-size",
}
# Each takes several values, and this is the flag for those after the first.
_SEVERAL = {
    "allowed-media-domains": "allowed-media-domains",
    "allowed-origins": "allowed-origins",
    "api-key": "other-api-key",
    "served-model-name": "other-model-name",
}
_SEVERAL_OF_VLLMS = ("cudagraph-capture-sizes", "cuda-graph-sizes", "lora-modules", "middleware")
_TRANSLATED = ("model", "config", "media-io-kwargs")
_CHECKED_BY_VALUE = ("dtype", "kv-cache-dtype", "load-format", "quantization")
_FLAG = re.compile(r"--?[a-zA-Z].*", re.DOTALL)  # and so no negative number


@dataclass
class _Option:
    name: str  # with hyphens, and none before it
    values: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # of a dotted flag


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {
            spelling.removeprefix("--"): parameter.is_flag
            for parameter in self.get_params(ctx)
            for spelling in (*parameter.opts, *parameter.secondary_opts)
            if spelling.startswith("--") and hasattr(parameter, "is_flag")
        }
        return super().parse_args(ctx, args if "--help" in args else translate(args, own))


def translate(words: list[str], own: Mapping[str, bool]) -> list[str]:
    """`own` says of each of our flags whether it is a switch. All refusals come at once."""
    options, positionals = _split(words, own)
    given = {option.name for option in options if not option.keys}
    from_files = [
        each
        for option in options
        if option.name == "config"
        for each in _read_config(_value(option), own)
        if each.name not in given and not (each.name == "model" and positionals)
    ]
    if not positionals and all(option.name != "model" for option in (*from_files, *options)):
        positionals = _model_among_values(options)
    options = _with_objects([*from_files, *options])
    positionals += [_value(option) for option in options if option.name == "model"]

    ours = [option for option in options if option.name in own]
    others = {
        option.name: " ".join(option.values) or "true"
        for option in options
        if option.name not in (*own, *_TRANSLATED)
    }
    _judge(others, {option.name: option.values for option in ours})
    return [*(word for option in ours for word in _spelled(option, own)), "--", *positionals]


def _split(words: list[str], own: Mapping[str, bool]) -> tuple[list[_Option], list[str]]:
    options: list[_Option] = []
    positionals: list[str] = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word == "--":
            positionals += rest
            break
        if not _FLAG.fullmatch(word):
            positionals.append(word)
            continue
        option = _option(word, own)
        options.append(option)
        name = option.name
        if option.values or (own[name] if name in own else vllm_options.is_switch(name)):
            continue
        if rest and (name in own or not _FLAG.fullmatch(rest[0])):
            option.values.append(rest.pop(0))
        while name in (*_SEVERAL, *_SEVERAL_OF_VLLMS) and rest and not rest[0].startswith("-"):
            option.values.append(rest.pop(0))
    return options, positionals


def _model_among_values(options: list[_Option]) -> list[str]:
    """On a line with no other MODEL, it is the last of a flag's several values."""
    lists = [option for option in options if len(option.values) > 1]
    if len(lists) > 1:
        flags = " and ".join(f"--{option.name}" for option in lists)
        raise SettingsError(f"MODEL may be among the values of {flags}. Put it before the flags.")
    return [option.values.pop() for option in lists]


def _option(word: str, own: Mapping[str, bool]) -> _Option:
    if joined := re.fullmatch(r"(-O)(\d)|(-q)([a-z]\S+)", word):
        word = "=".join(filter(None, joined.groups()))
    spelling, has_value, value = word.partition("=")
    head, *keys = spelling.split(".")
    name = _SHORT.get(head) or head.lstrip("-").replace("_", "-")
    if (
        name not in own
        and vllm_options.is_known(name.removeprefix("no-"))
        and name.startswith("no-")
    ):
        return _Option(name.removeprefix("no-"), ["false"])
    starting = [each for each in own if each.startswith(name)]  # vLLM takes a flag's beginning
    if len(starting) == 1 and name not in _TRANSLATED and not vllm_options.is_known(name):
        name = starting[0]
    return _Option(name, [value] if has_value else [], keys)


def _value(option: _Option) -> str:
    if not option.values:
        raise SettingsError(f"--{option.name} needs a value.")
    return option.values[0]


def _read_config(path: str, own: Mapping[str, bool]) -> Iterator[_Option]:
    try:
        content = yaml.safe_load(Path(path).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(content, dict):
        raise SettingsError(f"--config {path} must hold lines like `max-model-len: 8192`.")
    for key, value in content.items():
        option = _option(f"--{key}", own)
        if own.get(option.name) and value is False:
            yield _Option(f"no-{option.name}".removeprefix("no-no-"))
        elif value is True and (own.get(option.name) or option.values):
            yield option
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            texts = [
                each if isinstance(each, str) else json.dumps(each, default=str) for each in values
            ]
            yield _Option(option.name, texts, option.keys)


def _with_objects(options: list[_Option]) -> list[_Option]:
    """Joins dotted flags into their JSON objects, and video's loading options into our one."""
    names = {option.name for option in options if option.keys}
    if any(option.name == "media-io-kwargs" for option in options):
        names |= {"media-io-kwargs", "mm-processor-kwargs"}
    objects: dict[str, Any] = {name: {} for name in names}
    for option in options:
        if option.name in names:
            _merge(objects[option.name], option)
    if "media-io-kwargs" in objects:
        by_kind = objects.pop("media-io-kwargs")
        video = by_kind.pop("video", {})
        if by_kind or not isinstance(video, dict):
            raise SettingsError(
                '--media-io-kwargs is like {"video": {"fps": 1}}, with no other key.'
            )
        objects["mm-processor-kwargs"] = video | objects["mm-processor-kwargs"]
    plain = [option for option in options if option.name not in names]
    return plain + [_Option(name, [json.dumps(value)]) for name, value in objects.items()]


def _merge(whole: dict[str, Any], option: _Option) -> None:
    value: Any = _value(option)
    try:
        value = json.loads(value)
    except ValueError:
        if option.name == "limit-mm-per-prompt" and not option.keys:
            value = media_limits(value)
    for key in reversed(option.keys[1:]):
        value = {key: value}
    addition = {option.keys[0]: value} if option.keys else value
    if not isinstance(addition, dict):
        raise SettingsError(f"--{option.name} must be a JSON object.")
    _update(whole, addition)


def _update(whole: dict[str, Any], addition: dict[str, Any]) -> None:
    for key, value in addition.items():
        if isinstance(value, dict) and isinstance(whole.get(key), dict):
            _update(whole[key], value)
        else:
            whole[key] = value


def _judge(others: Mapping[str, str], ours: Mapping[str, list[str]]) -> None:
    known = {name: value for name, value in others.items() if vllm_options.is_known(name)}
    reasons = vllm_options.refusals(known)
    reasons += [
        f"--{name}: there is no such option. See jaxmm serve --help."
        for name in others
        if name not in known
    ]
    is_spread = ours.get("data-parallel-size", ["1"]) != ["1"]
    if is_spread and known.get("enable-expert-parallel", "false") != "false":
        reasons.append(
            "--enable-expert-parallel: each replica would hold all the experts. Use "
            "--tensor-parallel-size in place of --data-parallel-size."
        )
    for name in _CHECKED_BY_VALUE:
        try:
            Settings.parse({name.replace("-", "_"): next(iter(ours.get(name, ())), None)})
        except SettingsError as error:
            reasons.append(str(error))
    if reasons:
        raise SettingsError(reasons[0] if len(reasons) == 1 else vllm_options.refusal_text(reasons))
    vllm_options.give_notice(list(known))


def _spelled(option: _Option, own: Mapping[str, bool]) -> list[str]:
    if own[option.name] and not option.values:
        return [f"--{option.name}"]
    first = f"--{option.name}={_value(option)}"
    if len(option.values) > 1 and option.name not in _SEVERAL:
        raise SettingsError(f"--{option.name} takes one value.")
    return [first, *(f"--{_SEVERAL[option.name]}={value}" for value in option.values[1:])]
