"""How much room unmerged LoRA adapters get, from the settings and the adapters' configs."""

from jaxmm.errors import ModelError
from jaxmm.model_files.folder import ADAPTER_CONFIG, open_adapter
from jaxmm.options.settings import Settings

# With no --lora-modules, there is nothing to take these from.
_USUAL_SLOTS = 4
_USUAL_RANK = 16
_MOST_SLOTS = 8  # unless --max-loras says more


def slots_and_rank(settings: Settings) -> tuple[int, int] | None:
    """None if no adapter can be served."""
    paths = list((settings.lora_modules or {}).values())
    if not (paths or settings.enable_lora):
        return None
    slots = settings.max_loras or min(len(paths) or _USUAL_SLOTS, _MOST_SLOTS)
    return slots, settings.max_lora_rank or max(map(_rank, paths), default=_USUAL_RANK)


def _rank(path: str) -> int:
    config = open_adapter(path).read(ADAPTER_CONFIG)
    try:
        return int(max(config["r"], *(config.get("rank_pattern") or {}).values(), 1))
    except (KeyError, TypeError, AttributeError):
        raise ModelError(f"{ADAPTER_CONFIG} of {path} gives no rank as r.") from None
