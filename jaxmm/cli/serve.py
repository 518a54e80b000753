"""`jaxmm serve`: an OpenAI-compatible server."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from jaxmm.cli.options import ModelArgument, with_engine_flags
from jaxmm.common.cache import first_fault
from jaxmm.common.progress import console
from jaxmm.common.units import parse_bytes
from jaxmm.errors import SettingsError
from jaxmm.memory.host import host_bytes
from jaxmm.options.parsers import split_list
from jaxmm.options.settings import DEFAULT_MODEL, Settings, as_flags
from jaxmm_serving.replicas.lifeline import end_with_the_front
from jaxmm_serving.reporting.log import logging_to_stderr

if TYPE_CHECKING:
    from jaxmm_serving.replicas.supervisor import ReplicaCommand
    from jaxmm_serving.reporting.reporter import Reporter

logger = logging.getLogger("jaxmm")

_KEY_NAMES = ["JAXMM_API_KEY", "VLLM_API_KEY"]


@with_engine_flags
def serve(
    context: typer.Context,
    model: ModelArgument = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's name in the API. Default: MODEL.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar=_KEY_NAMES,
            help="Required of all requests but those for health, metrics and the page.",
        ),
    ] = None,
    require_api_key: Annotated[
        bool, typer.Option(help="Refuse to start without a key. The container sets this.")
    ] = False,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(help="Sites whose pages may call the API, or *. Default: none."),
    ] = None,
    allowed_lora_path: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            resolve_path=True,
            help="Lets clients with the API key load adapters from this folder. Default: none.",
        ),
    ] = None,
    max_request_bytes: Annotated[str, typer.Option(help="The largest body.")] = "256MiB",
    max_queued_requests: Annotated[int, typer.Option(min=1, help="Any more get a 429.")] = 4096,
    data_parallel_size: Annotated[
        int,
        typer.Option(
            "--data-parallel-size", "-dp", min=1, help="Run this many replicas on the one port."
        ),
    ] = 1,
    log_level: Annotated[
        Literal["trace", "debug", "info", "warning", "error", "critical"],
        typer.Option(
            "--log-level",
            "--uvicorn-log-level",
            case_sensitive=False,
            metavar="LEVEL",
            help="debug, info, warning, error or critical. From warning, only failures are logged.",
        ),
    ] = "info",
    log_format: Annotated[
        Literal["text", "json"], typer.Option(help="With json, each line is an object.")
    ] = "text",
    otlp_traces_endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="Send OpenTelemetry traces there.")
    ] = None,
    exit_when_ready: Annotated[
        bool,
        typer.Option("--exit-when-ready", help="Only fill the caches, for a later start."),
    ] = False,
    # `vllm_line.py` puts a flag's values after the first here.
    other_model_name: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
    other_api_key: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
    replica_socket: Annotated[Path | None, typer.Option(hidden=True)] = None,  # from the front
    *,
    settings: dict[str, Any],
) -> None:
    """Serve OpenAI's and Anthropic's APIs and a chat page. It takes vLLM's command lines."""
    from jaxmm_serving.admission import QueueLimits
    from jaxmm_serving.open_files import capacity, raise_soft_limit

    level = "debug" if log_level == "trace" else log_level  # which only uvicorn has
    context.with_resource(logging_to_stderr(level, as_json=log_format == "json"))
    if exit_when_ready:
        return _fill_caches(model, settings)

    keys = [_usable_key(key) for key in (api_key, *(other_api_key or ())) if key is not None]
    if require_api_key and not keys:
        raise SettingsError(
            "This server needs an API key. Set JAXMM_API_KEY, or pass --no-require-api-key to "
            "let in everyone who can reach the port."
        )
    names = [served_model_name or model, *(other_model_name or ())]
    _check_adapters(Settings(**settings), names, allowed_lora_path, bool(keys or replica_socket))
    origins = split_list(allowed_origins)
    total_bytes = Settings(**settings).max_queued_bytes or host_bytes() // 4 // data_parallel_size
    request_bytes = parse_bytes("--max-request-bytes", max_request_bytes)
    # Each kind has a share of its own, so that a flood of bodies cannot end a reply in progress.
    settings["max_queued_bytes"] = max(1, total_bytes // 2)
    body_bytes = max(1, total_bytes * 3 // 8)
    reply_bytes = max(1, total_bytes // 8)
    room = capacity(raise_soft_limit(), max_queued_requests, data_parallel_size)
    limits = QueueLimits(request_bytes, room.requests, body_bytes * data_parallel_size, reply_bytes)

    reporting = _reporting(otlp_traces_endpoint, names[0], is_replica=replica_socket is not None)

    if data_parallel_size > 1:
        from jaxmm_serving.replicas.front import run_front

        own_flags = {
            "served_model_name": served_model_name,
            "other_model_name": other_model_name,
            "allowed_lora_path": allowed_lora_path,
            "max_request_bytes": request_bytes,
            "max_queued_requests": max_queued_requests,
            "max_queued_bytes": total_bytes,
            "log_level": log_level,
            "log_format": log_format,
            "otlp_traces_endpoint": otlp_traces_endpoint,
        }
        commands = _replica_commands(data_parallel_size, model, settings, own_flags)
        with _bind(host, port, keys) as listener, reporting as reporter:
            return run_front(commands, listener, room.connections, keys, origins, limits, reporter)

    if replica_socket:
        end_with_the_front(replica_socket)
    with _bind_replica(replica_socket) if replica_socket else _bind(host, port, keys) as listener:
        from jaxmm.llm import AsyncLLM
        from jaxmm.memory.report import render
        from jaxmm_serving.app import create_app
        from jaxmm_serving.server import Health, run

        with reporting as reporter, AsyncLLM(model, **settings) as llm:
            console.print(render(llm.plan))
            app = create_app(
                llm,
                names[0],
                keys,
                origins,
                limits,
                other_names=names[1:],
                allowed_lora_path=allowed_lora_path,
                reporter=reporter,
            )
            run(app, listener, room.connections, Health(lambda: llm.stats.error))


def _fill_caches(model: str, settings: dict[str, Any]) -> None:
    """Downloads, tunes and compiles. Replicas share their programs, so one engine is enough."""
    from jaxmm.llm import LLM
    from jaxmm.memory.report import render

    with LLM(model, **settings) as llm:
        console.print(render(llm.plan))
    if fault := first_fault():
        raise SettingsError(f"The cache was not filled. {fault}")


@contextmanager
def _reporting(endpoint: str | None, model_name: str, is_replica: bool) -> Iterator["Reporter"]:
    from jaxmm_serving.app import all_routes
    from jaxmm_serving.reporting.reporter import Reporter

    with ExitStack() as stack:
        tracer = None
        if endpoint is not None:
            try:
                from jaxmm_serving.reporting.traces import exporting

                tracer = stack.enter_context(exporting(endpoint, model_name))
            except ImportError:
                raise SettingsError(
                    "--otlp-traces-endpoint needs the otel extra. In jaxmm's folder: "
                    'pip install ".[otel]"'
                ) from None
        yield Reporter(all_routes(), tracer, is_replica=is_replica)


def _check_adapters(
    settings: Settings, model_names: list[str], allowed_path: Path | None, has_key: bool
) -> None:
    for name in set(model_names) & set(settings.lora_modules or ()):
        raise SettingsError(f"--lora-modules gives an adapter the model's own name, {name}.")
    if allowed_path and not (settings.enable_lora or settings.lora_modules):
        raise SettingsError("--allowed-lora-path needs --enable-lora.")
    if allowed_path and not has_key:
        raise SettingsError(
            "--allowed-lora-path needs --api-key, or anyone could change the models."
        )


def _replica_commands(
    count: int, model: str, settings: dict[str, Any], own_flags: dict[str, Any]
) -> list["ReplicaCommand"]:
    """The keys and origins are left out, because the front checks them."""
    from jaxmm_serving.replicas.supervisor import ReplicaCommand

    commands = []
    for number, gpus in enumerate(_devices_of_replicas(count, Settings.parse(settings))):
        flags = settings | own_flags
        if "seed" in settings:  # or all would draw the same samples
            flags["seed"] = settings["seed"] ^ number
        variables = {name: value for name, value in os.environ.items() if name not in _KEY_NAMES}
        if gpus is not None:
            variables["CUDA_VISIBLE_DEVICES"] = gpus
        commands.append(ReplicaCommand([*as_flags(flags), "--", model], variables))
    return commands


def _devices_of_replicas(count: int, settings: Settings) -> list[str | None]:
    """Each one's CUDA_VISIBLE_DEVICES. On the CPU they share it."""
    from jaxmm.memory.target import attached_gpu

    driver = attached_gpu()
    if driver is None:
        return [None] * count
    each = settings.tensor_parallel_size
    if count * each > driver.count():
        raise SettingsError(
            f"--data-parallel-size {count} with --tensor-parallel-size {each} needs "
            f"{count * each} GPUs, and {driver.count()} are visible."
        )
    visible = split_list(os.environ.get("CUDA_VISIBLE_DEVICES")) or range(driver.count())
    return [",".join(map(str, visible[i * each : (i + 1) * each])) for i in range(count)]


def _usable_key(given: str) -> str:
    """HTTP drops the white space around a header's value, and a key file often ends in some."""
    key = given.strip()
    if not key:
        raise SettingsError("--api-key is empty, which would leave the server open.")
    try:
        key.encode()
    except UnicodeEncodeError:
        raise SettingsError("--api-key is not valid UTF-8.") from None
    if any(character < " " or character == "\x7f" for character in key):
        raise SettingsError("--api-key holds a line break or another control character.")
    return key


def _bind(host: str, port: int, keys: list[str]) -> socket.socket:
    """A socket that does not listen yet. Binding it before start-up shows a busy port at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise SettingsError(f"Cannot listen on {host} port {port}: {error.strerror}.") from None
    if not keys and not ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning(
            f"There is no --api-key, so everyone who can reach port {port} can use this server."
        )
    return listener


def _bind_replica(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if path.is_socket():  # from before this process started itself again
            path.unlink()
        listener.bind(str(path))
    except OSError as error:
        listener.close()
        raise SettingsError(f"Cannot listen on {path}: {error}. TMPDIR moves it.") from None
    return listener
