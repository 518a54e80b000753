"""Chooses a back end for each site."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxmm.errors import SettingsError
from jaxmm.ops import backends
from jaxmm.ops.backends import Choice
from jaxmm.ops.kernel import Chip, Site


@dataclass(frozen=True)
class Selection:
    """Which back end and tiles serve each site, given the setting, the chip and the trials."""

    setting: str  # --kernels
    chip: Chip
    gpu: bool  # without one, a kernel that is asked for by name is interpreted
    measured: Mapping[Site, Choice] = field(default_factory=dict)  # the winners of trials
    graph_loops: bool = True  # whether the loops of XLA's sampler go inside its CUDA graph
    graph_collectives: bool = True  # whether NCCL's calls go inside a step's

    def choice(self, site: Site) -> Choice:
        """The winner of the site's trials, or else the presumed best."""
        return self.measured.get(site) or self.candidates(site)[0]

    def bind(self, site: Site) -> Callable[..., Any]:
        choice = self.choice(site)
        function = backends.bind(site.op, choice, self.chip, interpret=not self.gpu)
        return jax.named_scope(site.scope)(function)

    def candidates(self, site: Site) -> list[Choice]:
        """All that the setting allows at a site, the presumed best first."""
        names = self._backends(site)
        found = []
        for name in names:
            found += backends.choices(name, site, self.chip)
        if not found:
            needs = "Hopper and a 16-bit --dtype" if names == ["pallas"] else "Ampere or later"
            raise SettingsError(
                f"--kernels {self.setting} has no {site.op} for {site.dtype} at width {site.width} "
                f"on sm_{self.chip.capability}. It needs {needs}; --kernels auto always works."
            )
        return found

    def by_operation(self, sites: Iterable[Site]) -> dict[str, str]:
        """Each operation's back end, or several joined by + where its sites differ."""
        used: dict[str, set[str]] = {op: set() for op in backends.REFERENCES}
        for site in sites:
            if backends.has_kernels(site):
                used[site.op].add(self.choice(site).backend)
        return {op: "+".join(sorted(names)) for op, names in used.items() if names}

    def _backends(self, site: Site) -> list[str]:
        if not backends.has_kernels(site):
            return ["xla"]
        # Pallas has none for drafts, and a wider head's results would not fit a thread's registers.
        attention = site.op.endswith("attention") and not site.drafts and site.width <= 256
        if self.setting == "pallas":
            return ["pallas" if attention else "triton"]
        if self.setting != "auto":
            return [self.setting]
        if not self.gpu or self.chip.capability < 80:
            return ["xla"]
        return ["pallas", "triton", "xla"] if attention else ["triton", "xla"]
