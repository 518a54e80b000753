"""Rewrites a `vllm serve` command line as one for `jaxmm serve`.

Typer parses the result. Neither it nor argparse can split the line itself: both need every flag to
be declared, but dotted keys and the patterns of `vllm_options.py` are open-ended.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from typer.core import TyperCommand, TyperOption

from jaxmm.cli.options import is_module
from jaxmm.errors import SettingsError
from jaxmm.options import vllm_options
from jaxmm.options.declaration import declared
from jaxmm.options.parsers import merged, read_media_limits
from jaxmm.options.settings import Settings, flag

# Of these two, the last flag wins but may have several values. Those after its first go here.
_OTHER_VALUES = {"api-key": "other-api-key", "served-model-name": "other-model-name"}
_TRANSLATED = ("model", "config", "media-io-kwargs")
_FLAG = re.compile(r"--?[a-zA-Z].*", re.DOTALL)  # and so no negative number


type OwnFlags = Mapping[str, TyperOption]  # by each spelling, like `tensor-parallel-size` or `-tp`


@dataclass
class _Given:
    """A flag, as a line or a config file gives it."""

    name: str  # with hyphens, and none before it
    values: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # of a dotted flag


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {
            spelling.removeprefix("--"): parameter
            for parameter in self.get_params(ctx)
            for spelling in (*parameter.opts, *parameter.secondary_opts)
            if isinstance(parameter, TyperOption)
        }
        return super().parse_args(ctx, args if "--help" in args else _translate(args, own))


def _translate(words: list[str], own: OwnFlags) -> list[str]:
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
    options = _with_objects([_as_runner(option) for option in (*from_files, *options)])
    positionals += [_value(option) for option in options if option.name == "model"]

    ours = [option for option in options if option.name in own]
    others = {
        option.name: " ".join(option.values) or "true"
        for option in options
        if option.name not in (*own, *_TRANSLATED)
    }
    _judge(others, {option.name: option.values for option in ours})
    return [*(word for option in ours for word in _spelled(option, own)), "--", *positionals]


def _split(words: list[str], own: OwnFlags) -> tuple[list[_Given], list[str]]:
    options: list[_Given] = []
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
        option = _given(word, own)
        options.append(option)
        if option.values or _is_switch(option.name, own):
            continue
        if rest and (option.name in own or not _FLAG.fullmatch(rest[0])):
            option.values.append(rest.pop(0))
        while _takes_several(option.name, own) and rest and not rest[0].startswith("-"):
            option.values.append(rest.pop(0))
    return options, positionals


def _is_switch(name: str, own: OwnFlags) -> bool:
    return own[name].is_flag if name in own else vllm_options.is_switch(name)


def _takes_several(name: str, own: OwnFlags) -> bool:
    if name in own:
        return own[name].multiple or name in _OTHER_VALUES
    return name in vllm_options.SEVERAL_VALUES


def _model_among_values(options: list[_Given]) -> list[str]:
    """On a line with no other MODEL, it is the last of a flag's several values."""
    lists = [
        option
        for option in options
        if len(option.values) > 1
        and not (option.name == "lora-modules" and is_module(option.values[-1]))
    ]
    if len(lists) > 1:
        flags = " and ".join(f"--{option.name}" for option in lists)
        raise SettingsError(f"MODEL may be among the values of {flags}. Put it before the flags.")
    return [option.values.pop() for option in lists]


def _given(word: str, own: OwnFlags) -> _Given:
    if re.fullmatch(r"-O\d|-q[a-z]\S+", word):  # a letter and its value, as in -O3 and -qfp8
        word = f"{word[:2]}={word[2:]}"
    spelling, has_value, value = word.partition("=")
    head, *keys = spelling.split(".")
    head = own[head].opts[0] if head in own else vllm_options.SHORT_FLAGS.get(head, head)
    name = head.lstrip("-").replace("_", "-")
    negated = name.removeprefix("no-")
    if negated != name and name not in own and vllm_options.is_known(negated):
        return _Given(negated, ["false"])
    starting = [each for each in own if each.startswith(name)]  # vLLM takes a flag's beginning
    if len(starting) == 1 and name not in _TRANSLATED and not vllm_options.is_known(name):
        name = starting[0]
    return _Given(name, [value] if has_value else [], keys)


def _value(option: _Given) -> str:
    if not option.values:
        raise SettingsError(f"--{option.name} needs a value.")
    return option.values[0]


def _read_config(path: str, own: OwnFlags) -> Iterator[_Given]:
    try:
        content = yaml.safe_load(Path(path).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(content, dict):
        raise SettingsError(f"--config {path} must hold lines like `max-model-len: 8192`.")
    for key, value in content.items():
        option = _given(f"--{key}", own)
        is_own_switch = option.name in own and own[option.name].is_flag
        if is_own_switch and value is False:
            name = option.name
            yield _Given(name.removeprefix("no-") if name.startswith("no-") else f"no-{name}")
        elif value is True and (is_own_switch or option.values):
            yield option
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            texts = [
                each if isinstance(each, str) else json.dumps(each, default=str) for each in values
            ]
            yield _Given(option.name, texts, option.keys)


def _as_runner(option: _Given) -> _Given:
    asks_to_pool = vllm_options.asks_to_pool(option.name, " ".join(option.values))
    return _Given("runner", ["pooling"]) if asks_to_pool else option


def _with_objects(options: list[_Given]) -> list[_Given]:
    """Joins dotted flags into their JSON objects, and video's loading options into our one."""
    names = {option.name for option in options if option.keys}
    if any(option.name == "media-io-kwargs" for option in options):
        names |= {"media-io-kwargs", "mm-processor-kwargs"}
    objects: dict[str, Any] = {name: {} for name in names}
    for option in options:
        if option.name in names:
            objects[option.name] = merged(objects[option.name], _as_object(option))
    if "media-io-kwargs" in objects:
        by_kind = objects.pop("media-io-kwargs")
        video = by_kind.pop("video", {})
        if by_kind or not isinstance(video, dict):
            raise SettingsError(
                '--media-io-kwargs is like {"video": {"fps": 1}}, with no other key.'
            )
        objects["mm-processor-kwargs"] = video | objects["mm-processor-kwargs"]
    plain = [option for option in options if option.name not in names]
    return plain + [_Given(name, [json.dumps(value)]) for name, value in objects.items()]


def _as_object(option: _Given) -> dict[str, Any]:
    value: Any = _value(option)
    try:
        value = json.loads(value)
    except ValueError:
        if option.name == "limit-mm-per-prompt" and not option.keys:
            value = read_media_limits("--limit-mm-per-prompt", value)
    for key in reversed(option.keys):
        value = {key: value}
    if not isinstance(value, dict):
        raise SettingsError(f"--{option.name} must be a JSON object.")
    return value


def _judge(others: Mapping[str, str], ours: Mapping[str, list[str]]) -> None:
    reasons = [
        f"--{name}: there is no such option. See jaxmm serve --help."
        for name in others
        if not vllm_options.is_known(name)
    ]
    is_spread = ours.get("data-parallel-size", ["1"]) != ["1"]
    if is_spread and others.get("enable-expert-parallel", "false") != "false":
        reasons.append(
            "--enable-expert-parallel: each replica would hold all the experts. Use "
            "--tensor-parallel-size in place of --data-parallel-size."
        )
    for name, setting in declared(Settings).items():
        values = ours.get(name.replace("_", "-"))
        try:
            if values and setting.parser.written_as is str:  # Typer has yet to read the numbers
                setting.parser.read(flag(name), values[0])
        except ValueError as error:
            reasons.append(str(error))
    vllm_options.accept(others, reasons)


def _spelled(option: _Given, own: OwnFlags) -> list[str]:
    if own[option.name].is_flag and not option.values:
        return [f"--{option.name}"]
    if len(option.values) > 1 and not _takes_several(option.name, own):
        raise SettingsError(f"--{option.name} takes one value.")
    later = _OTHER_VALUES.get(option.name, option.name)
    return [f"--{option.name}={_value(option)}", *(f"--{later}={v}" for v in option.values[1:])]
