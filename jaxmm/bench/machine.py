"""The machine that a check or a benchmark runs on, and the kernels that it can run."""

import platform
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax

from jaxmm import compat
from jaxmm.common.compilers import versions
from jaxmm.isolation.children import ChildError
from jaxmm.memory.cards import CARDS, card_titled
from jaxmm.memory.target import attached_gpu
from jaxmm.ops import backends
from jaxmm.ops.backends import Choice
from jaxmm.ops.kernel import Chip, Site
from jaxmm.tuning.child import TrialProcess
from jaxmm.tuning.trial import device_name

_STAND_IN = "(stand-in)"


class Machine(NamedTuple):
    device: str
    gpu: bool
    chip: Chip  # with no GPU, the one that the interpreters play
    versions: dict[str, str]
    problems: list[str]

    @classmethod
    def find(cls, child: TrialProcess) -> "Machine":
        """Describe this machine. JAX starts only in the child, so the card's memory stays free."""
        found = {"python": platform.python_version(), **versions()}
        found |= versions(("flax", "transformers"))
        problems = []
        try:
            kind, name = child.call(device_name)
        except ChildError as error:
            kind = "none"
            name = "none"
            problems.append(f"JAX did not start: {error}.")
        driver = attached_gpu() if kind == "gpu" else None
        if driver:
            found["CUDA driver"] = driver.cuda_version()
            return cls(name, True, driver.chip(), found, problems)
        if compat.has_nvidia_driver() and jax.config.jax_platforms != "cpu":
            problems.append("JAX cannot use the attached GPU. It needs the cuda12 or cuda13 extra.")
        return cls(name, False, CARDS["h100"].chip, found, problems)

    @property
    def stand_in(self) -> bool:
        """Whether the GPU is the tests' stand-in, where kernels do nothing and reads give zeros."""
        return self.device.endswith(_STAND_IN)

    @property
    def card(self) -> str | None:
        """The device's name for --gpu, if it is a known card or stands in for one."""
        card = card_titled(self.device.removesuffix(_STAND_IN).strip())
        return card.name if card else None

    @property
    def caveat(self) -> str | None:
        """What a reader must know of figures that come from no real card."""
        if self.stand_in:
            return (
                "This is a rehearsal on the stand-in driver, where kernels do nothing and reads "
                "give zeros. Its values and times mean nothing."
            )
        if not self.gpu:
            return "With no GPU this is a rehearsal in the interpreters. It says nothing of speed."
        return None

    def unavailable(self, backend: str) -> str | None:
        """Why a back end cannot run here at all."""
        if backend == "triton" and not find_spec("triton"):
            return "Triton is not installed"
        if backend == "triton" and not find_spec("jax_triton"):
            return "jax-triton is not installed"
        if backend == "pallas" and not self.gpu and not compat.HAS_MOSAIC_INTERPRETER:
            return "its interpreter needs JAX 0.12"
        if backend == "pallas" and self.chip.capability != 90:
            return "it needs a Hopper GPU"
        return None

    def choices(self, site: Site, *, all_tiles: bool) -> list[Choice]:
        """Each available back end's default tiles at the site, or all its tilings."""
        found = []
        for backend in ("pallas", "triton", "xla"):
            if not self.unavailable(backend):
                choices = backends.choices(backend, site, self.chip)
                found += choices if all_tiles else choices[:1]
        return found

    def to_dict(self) -> dict[str, Any]:
        chip = self.chip._asdict() if self.gpu else None
        skipped = {}
        for backend in ("pallas", "triton"):
            reason = self.unavailable(backend)
            if reason:
                skipped[backend] = reason
        return {**self._asdict(), "chip": chip, "unavailable": skipped, "caveat": self.caveat}
