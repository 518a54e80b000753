"""The solver over a model whose costs are simple arithmetic."""

import shlex

import pytest

from jaxmm import PlanError, SettingsError
from jaxmm.common.units import GIB, MIB
from jaxmm.memory.cards import CARDS
from jaxmm.memory.plan import Footprint
from jaxmm.memory.planner import solve
from jaxmm.memory.target import Target
from jaxmm.ops.paging import Paging
from jaxmm.options.settings import Settings
from jaxmm.runtime.model_programs import ModelPrograms
from jaxmm.runtime.program_memory import ProgramMemory


class Model(ModelPrograms):
    """A page costs 1 MiB. So do 16 image tokens, or 16 step tokens if those are more."""

    context_limit, lowest_image_cap = 131_072, 256
    weights_bytes, page_bytes, request_bytes = 8 * GIB, MIB, 0
    surprise = growth = adapters_bytes = 0
    paging, has_spans, least_image_tokens = Paging(), False, 4

    def __init__(self):
        pass

    def image_tokens(self, cap):
        return min(cap or 16_384, 16_384)

    def probe(self, limits):
        temp = max(limits.max_image_tokens, limits.max_num_batched_tokens) * MIB // 16
        return Footprint(0, 0, temp, (ProgramMemory("largest", temp, 0),))

    def measure(self, limits, pages, snapshots):
        temp = self.probe(limits).activation_bytes + self.growth * pages
        programs = ProgramMemory("largest", temp, 0), ProgramMemory("odd", temp + self.surprise, 0)
        return Footprint(0, 0, temp + self.surprise, programs)

    def kernels(self):
        return {}


def plan(spare_mib, model=None, **given):
    settings = Settings.parse(given)
    budget = settings.memory or 9 * GIB + spare_mib * MIB
    card = max(budget, 24 * GIB)
    target = Target("card", None, CARDS["l4"].chip, budget, card, card, reserve_bytes=GIB)
    return solve(model or Model(), settings, target, "model", "bfloat16")


@pytest.mark.parametrize(
    ("spare_mib", "context", "image_cap"),
    [
        (4096, 131_072, 16_384),
        (2048, 65_536, 16_384),
        (1536, 32_768, 16_384),
        (1535, 1023 * 64, 8192),
        (512, 16_384, 4096),
        (288, 2048, 1024),
    ],
)
def test_unset_limits_come_down_in_order_and_the_rest_is_kv(spare_mib, context, image_cap):
    result = plan(spare_mib)
    assert (result.fits, result.max_model_len, result.max_image_tokens) == (
        True,
        context,
        image_cap,
    )
    assert result.total_bytes == result.budget_bytes
    assert len(result.notes) == (context < 131_072) + (image_cap < 16_384)


@pytest.mark.parametrize(
    ("spare_mib", "given"),
    [
        (287, {}),
        (-3000, {}),
        (1024, {"max_model_len": 131_072}),
        (1030, {"max_image_tokens": 16_384}),
        (1024, {"kv_cache_memory_bytes": "4GiB"}),
        (4096, {"kv_cache_memory_bytes": "10MiB"}),
    ],
)
def test_explicit_limits_are_never_lowered_and_each_suggestion_fits(spare_mib, given):
    refused = plan(spare_mib, **given)
    assert not refused.fits and refused.suggestions
    for suggestion in refused.suggestions:
        words = shlex.split(suggestion)
        flags = {
            flag[2:].replace("-", "_"): int(value) if value.isdigit() else value
            for flag, value in zip(words[::2], words[1::2], strict=True)
        }
        assert plan(spare_mib, **{**given, **flags}).fits


def test_a_final_program_that_needs_more_than_the_probes_costs_pages():
    model = Model()
    model.surprise = 100 * MIB
    assert plan(4096, model).kv_cache_bytes == (4096 - 1024 - 100) * MIB


def test_temporaries_that_grow_with_the_pool_are_refused():
    model = Model()
    model.growth = MIB // 30  # one layer's pages
    with pytest.raises(PlanError, match="largest grow with the KV pool"):
        plan(4096, model)


def test_requests_come_down_until_their_state_takes_a_third():
    model = Model()
    model.request_bytes = 100 * MIB
    assert plan(6000, model).max_num_seqs == 20


@pytest.mark.parametrize(
    ("spare_mib", "given", "snapshots"),
    [
        (8000, {}, 10),  # an eighth of the spare memory
        (80_000, {"max_num_seqs": 8}, 32),  # four for each request
        (80_000, {"max_num_seqs": 1}, 16),
        (1024 + 512 + 199, {}, 1),  # only what a context of 32,768 leaves
        (1024 + 512 + 99, {}, 0),
        (8000, {"enable_prefix_caching": False}, 0),
    ],
)
def test_snapshots_of_state_come_out_of_the_kv_cache(spare_mib, given, snapshots):
    model = Model()
    model.request_bytes = 100 * MIB
    result = plan(spare_mib, model, **given)
    assert result.state_snapshots == snapshots
    assert result.state_bytes == snapshots * 100 * MIB
    assert result.kv_cache_bytes == (spare_mib - 1024 - snapshots * 100) * MIB
    is_explained = any("Prefix caching is off" in note for note in result.notes)
    assert is_explained == (not snapshots and not given)


class Windowed(Model):
    """Five bands with a window of 1,024 tokens, and images of up to 5,000 that are spans."""

    paging, has_spans = Paging(window=1024, bands=5), True

    def image_tokens(self, cap):
        return min(cap or 5000, 5000)


def test_a_request_needs_its_full_layers_and_only_its_windows():
    """A band holds 16 pages of window, and 9 for a chunk of 512 tokens that starts anywhere."""
    result = plan(4096, Windowed(), max_image_tokens=280, kv_cache_memory_bytes="1000MiB")
    assert result.max_model_len == (1000 - 5 * (16 + 9)) * 64
    assert result.window_kv_tokens == 5 * 17 * 64


def test_a_step_grows_to_hold_a_span_beside_every_other_requests_token():
    result = plan(4096, Windowed(), max_num_seqs=8)
    assert (result.max_image_tokens, result.max_num_batched_tokens) == (5000, 5007)


def test_a_short_step_lowers_the_image_cap_unless_that_is_set():
    result = plan(4096, Windowed(), max_num_batched_tokens=512)
    assert result.max_image_tokens == 512
    assert "lowered from 5,000 to 512" in result.notes[0]
    with pytest.raises(SettingsError, match="must be at least 600, and not 512"):
        plan(4096, Windowed(), max_num_batched_tokens=512, max_image_tokens=600)
    with pytest.raises(SettingsError, match="must be at least 4, and not 2"):
        plan(4096, Windowed(), max_num_batched_tokens=2)
