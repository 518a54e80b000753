"""Lists what users depend on: names, commands, routes, metrics and the plan's keys.

Run as a script, it prints those that this checkout documents. At a release, save that in
tests/data/documented.
"""

import asyncio
import dataclasses
import inspect
import json
import re
from pathlib import Path

import httpx
import typer.main
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import jaxmm
import jaxmm.cli
from jaxmm.options.settings import Settings
from jaxmm.params import PromptOptions
from jaxmm_serving.app import create_app

MODEL = Path(__file__).parent / "data/tiny-idefics3"
SETTINGS = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32}
PROTOCOL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
ONLY_RETURNED = ("Plan", "Reply", "TokenLogprob", "ToolCall")  # so nobody calls these
HTTP_METHODS = ("GET", "HEAD", "POST")
# The OpenAPI spec leaves these out.
UNLISTED_PATHS = ("/", "/openapi.json", "/healthz", "/readiness", "/liveness")


def surface():
    """Sections of entries, each a list of words. A later version may only add to them."""
    with jaxmm.AsyncLLM(MODEL, **SETTINGS) as llm:
        stats = llm.stats
        served = asyncio.run(ask_server(create_app(llm, "tiny")))
    return {
        "names": {name: members(getattr(jaxmm, name)) for name in jaxmm.__all__},
        "parameters": signatures(),
        "fields": fields(stats),
        "commands": commands(typer.main.get_command(jaxmm.cli.app), "jaxmm"),
        "routes": served["routes"],
        "metrics": served["metrics"],
        "plan keys": {"/v1/plan": keys(served["plan"]), "jaxmm profile --json": keys(profile())},
    }


def members(value):
    """A class's public attributes, or the exceptions that catch an error."""
    if not inspect.isclass(value):
        return []
    if issubclass(value, Exception):
        return [base.__name__ for base in value.__mro__[1:-2]]
    return [name for name in dir(value) if not name.startswith("_") or name in PROTOCOL_METHODS]


def signatures():
    found = {}
    for name in jaxmm.__all__:
        value = getattr(jaxmm, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            continue
        found[name] = parameters(value)
        for member, method in inspect.getmembers(value, inspect.isfunction):
            if not member.startswith("_"):
                found[f"{name}.{member}"] = parameters(method)
    found["**settings"] = [field.name for field in dataclasses.fields(Settings)]
    found["**options"] = list(inspect.signature(PromptOptions).parameters)
    return found


def parameters(function):
    """One that may be given by position has its place before it, as in `1:messages`."""
    words = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            words.append(f"{place}:{parameter.name}")
        elif parameter.kind is parameter.VAR_KEYWORD:
            words.append("**")
        else:
            words.append(parameter.name)
    return words


def fields(stats):
    found = {"llm.stats": [name for name in dir(stats) if not name.startswith("_")]}
    for name in jaxmm.__all__:
        value = getattr(jaxmm, name)
        if dataclasses.is_dataclass(value):
            found[name] = [field.name for field in dataclasses.fields(value)]
        elif hasattr(value, "_fields"):
            found[name] = list(value._fields)
    return found


def commands(command, name):
    """The flags and environment variables of a command, and of the commands under it."""
    words = []
    for parameter in command.params:
        if parameter.param_type_name == "option":
            words += [*parameter.opts, *parameter.secondary_opts]
            variables = parameter.envvar or []
            words += [variables] if isinstance(variables, str) else variables
    found = {name: words}
    for child_name, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{name} {child_name}")
    return found


async def ask_server(app):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http:
        routes = {}
        for path in sorted({*app.openapi()["paths"], *UNLISTED_PATHS}):
            routes[path] = []
            for method in HTTP_METHODS:
                response = await http.request(method, path, json={})
                if response.status_code not in (404, 405):
                    routes[path].append(method)
        metrics = {}
        for family in text_string_to_metric_families((await http.get("/metrics")).text):
            for sample in family.samples:
                metrics[sample.name] = [family.type, *sorted(sample.labels)]
        plan = (await http.get("/v1/plan")).json()
    return {"routes": routes, "metrics": metrics, "plan": plan}


def profile():
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    done = CliRunner().invoke(jaxmm.cli.app, ["profile", str(MODEL), "--json", *flags])
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def keys(value):
    """The keys of a JSON value at every depth, as in `programs.name`."""
    found = set()
    if isinstance(value, list):
        for item in value:
            found.update(keys(item))
    elif isinstance(value, dict):
        for key, inner in value.items():
            found.add(key)
            found.update(f"{key}.{inner_key}" for inner_key in keys(inner))
    return sorted(found)


def documented(found, root):
    """Without the Python names that the manual never shows. The others describe themselves."""
    pages = "\n".join(page.read_text() for page in [root / "README.md", *root.glob("docs/*.md")])
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL))
    shown = {*re.findall(r"\w+", re.sub("--(no-)?", " ", code).replace("-", "_")), "self", "**"}
    shown |= {*PROTOCOL_METHODS, "Exception", "ValueError", *found["fields"]["llm.stats"]}
    kept = dict(found)
    for section in ("names", "parameters", "fields"):
        kept[section] = {
            entry: [word for word in words if word.rpartition(":")[2] in shown]
            for entry, words in found[section].items()
            if not (section == "parameters" and entry in ONLY_RETURNED)
        }
    return kept


def as_text(found):
    text = json.dumps(found, indent=2)
    return re.sub(r"\[[^\]]*\]", lambda words: json.dumps(json.loads(words[0])), text)


if __name__ == "__main__":
    print(as_text(documented(surface(), Path(__file__).parents[1])))
