"""What comes before planning: opening a model, trying the kernels, and claiming the device."""

from typing import Any

from jaxmm.loading.adapter import check_adapter
from jaxmm.loading.checkpoint import with_own_head
from jaxmm.memory.cards import CARDS
from jaxmm.memory.host import host_bytes, host_cores
from jaxmm.memory.planner import Planner
from jaxmm.memory.target import Target, attached_gpu, check_gpu_setup, find_target
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.families import Blueprint
from jaxmm.ops.selection import Selection
from jaxmm.options.environment import is_switched_on
from jaxmm.options.settings import Settings
from jaxmm.tuning.model_trials import ModelTrials
from jaxmm.tuning.side_by_side import most_children
from jaxmm.tuning.tuner import Tuned

_INTERPRETED_CHIP = CARDS["h100"].chip  # which the interpreters play on the CPU
_TRIALS_OFF = "JAXMM_TRIALS is off, so the default kernels and the programs run unchecked."


def open_model(model: Any, settings: Settings) -> Blueprint:
    folder = ModelFolder.for_settings(model, settings)
    check_adapter(folder)
    return with_own_head(Blueprint(folder, settings))


def set_up_planner(blueprint: Blueprint, settings: Settings, gpu: str | None = None) -> Planner:
    """A planner for the card named `gpu`, or else for this machine.

    With a GPU attached, this runs trials in a child process, and then takes the card's memory.
    They come in that order because the child needs the memory too.
    """
    tuned = Tuned({}, []) if gpu else run_trials(trials_for(blueprint, settings), settings)
    return planner_for(blueprint, settings, find_target(settings, gpu), tuned)


def planner_for(blueprint: Blueprint, settings: Settings, target: Target, tuned: Tuned) -> Planner:
    return Planner(blueprint, settings, target, _selection(settings, target, tuned), tuned.notes)


def trials_for(blueprint: Blueprint, settings: Settings) -> ModelTrials | None:
    """None if there is no card to try anything on, or if trials are off."""
    driver = attached_gpu()
    if driver is None or not is_switched_on("JAXMM_TRIALS"):
        return None
    selection = Selection(settings.kernels, driver.chip(), gpu=True)
    card = f"{driver.name()}, {driver.cuda_version()}"
    children = most_children(driver.total_bytes(), host_bytes(), host_cores())
    return ModelTrials(blueprint, selection, card, children)


def run_trials(trials: ModelTrials | None, settings: Settings) -> Tuned:
    is_attached = attached_gpu() is not None
    if is_attached:
        check_gpu_setup(settings)
    if trials:
        return trials.run()
    return Tuned({}, [_TRIALS_OFF] if is_attached else [])


def _selection(settings: Settings, target: Target, tuned: Tuned) -> Selection:
    if target.chip is None:
        return Selection(settings.kernels, _INTERPRETED_CHIP, gpu=False, measured=tuned.choices)
    return Selection(
        settings.kernels,
        target.chip,
        gpu=True,
        measured=tuned.choices,
        graph_loops=tuned.graph_loops,
        graph_collectives=is_switched_on("JAXMM_GRAPH_COLLECTIVES"),
    )
