"""Forecasts for Qwen3-VL-8B's widths at a small depth, against arithmetic on its config."""

import json
import random
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from jaxmm import SettingsError
from jaxmm.cost.rates import rates_of
from jaxmm.cost.step_cost import StepModel, calls_of
from jaxmm.engine.setup import open_model, set_up_planner
from jaxmm.memory.cards import CARDS
from jaxmm.memory.workload import RequestShape
from jaxmm.ops.kernel import Load
from jaxmm.options.settings import Settings
from jaxmm.profiling.ranking import Row, deployment
from jaxmm.profiling.speed import SpeedModel
from jaxmm.profiling.study import StudyInputs, study
from jaxmm.runtime.compiler import compilations
from tests.support import jaxmm, needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.slow, pytest.mark.usefixtures("own_cache")]

LAYERS = 4
WIDTH = 4096
VOCAB = 151_936
LAYER_WEIGHTS = WIDTH * (2 * (32 + 8) * 128 + 3 * 12_288)
TOKEN_KV_BYTES = LAYERS * 2 * 8 * 128 * 2
TOWER_WEIGHTS = 2 * 1152 * (4 * 1152 + 2 * 4304)
SETTINGS = Settings(max_image_tokens=1024, max_model_len=8192)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    text = {"hidden_size": WIDTH, "intermediate_size": 12_288, "num_hidden_layers": LAYERS}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    vision = {"out_hidden_size": WIDTH, "depth": 2, "deepstack_visual_indexes": [0]}
    config = {"text_config": text | {"vocab_size": VOCAB}, "vision_config": vision}
    folder = tmp_path_factory.mktemp("shallow")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_vl", **config}))
    return folder


@pytest.fixture(scope="module")
def planned(folder):
    planner = set_up_planner(open_model(folder, SETTINGS), SETTINGS, "l40s")
    return planner, planner.plan()


@pytest.mark.parametrize("name", CARDS)
def test_no_forecast_is_faster_than_the_cards_physical_floor(planned, name):
    planner, plan = planned
    card = CARDS[name]
    model = SpeedModel(planner, plan, rates_of(card))
    rng = random.Random(name)
    for _ in range(4):
        images = ((rng.randint(1, 3), rng.randint(32, 1500), rng.randint(32, 1500)),)
        shape = RequestShape(images[: rng.randint(0, 1)], rng.randint(1, 3000), rng.randint(2, 40))
        at_once = rng.choice([1, 2, 7, 40])
        speed = model.speed(shape, at_once)

        image_tokens = planner.image_tokens(shape, plan.max_image_tokens)
        prompt = image_tokens + shape.input_tokens
        weight_bytes = 2 * (LAYERS * LAYER_WEIGHTS + VOCAB * WIDTH)
        reading = (weight_bytes + prompt * TOKEN_KV_BYTES) / card.bandwidth_gb_s / 1e9
        flops = 2 * (prompt * LAYERS * LAYER_WEIGHTS + 4 * image_tokens * TOWER_WEIGHTS)
        prefill = flops / card.tflops / 1e12
        assert speed.token_seconds >= reading, (shape, at_once)
        assert speed.first_token_seconds >= prefill
        assert speed.burst_seconds >= at_once * prefill
        assert speed.requests_per_second <= min(
            1 / prefill, at_once / reading / shape.output_tokens
        )


def test_one_client_waits_for_its_prefill_and_then_for_each_decode(planned):
    planner, plan = planned
    rates = rates_of(CARDS["l4"])
    steps = StepModel(planner.programs, plan.limits, rates)
    prefill = steps.cost(Load(chunks=((4096, 4096),))).total.seconds
    decode = steps.cost(Load(decodes=(4100,))).total.seconds  # from its own program, not scaled
    speed = SpeedModel(planner, plan, rates).speed(RequestShape((), 4096, 11), at_once=1)
    assert speed.first_token_seconds == pytest.approx(prefill, rel=0.01)
    assert speed.token_seconds == pytest.approx(decode, rel=0.02)
    assert 1 / speed.requests_per_second == pytest.approx(prefill + 10 * decode, rel=0.02)


@pytest.mark.matrix
@pytest.mark.parametrize("load", [Load(chunks=((300, 900),)), Load(crops=(1024,))])
def test_a_bucket_that_is_scaled_from_the_largest_costs_about_what_its_own_does(planned, load):
    planner, plan = planned
    steps = StepModel(planner.programs, plan.limits, rates_of(CARDS["l40s"]))
    calls = calls_of(load, len(load.chunks), planner.programs.buckets(plan.limits))
    scaled = sum(cost.seconds for call in calls for cost in steps.scaled_costs(call))
    assert scaled == pytest.approx(steps.cost(load).total.seconds, rel=0.1)


def test_cards_of_one_generation_share_their_programs_and_prices_give_a_cost(planned):
    planner, plan = planned
    before = compilations.value
    small = set_up_planner(planner.blueprint, SETTINGS, "l4:memory=8GiB:name=mine")
    shape = RequestShape.parse("image=2000x2000,in=3000,out=20")
    found = study(StudyInputs("m", {}, [shape], {"mine": 0.9}), small)
    assert compilations.value == before
    assert found.plan.activation_bytes == plan.activation_bytes
    (row,) = found.to_dict()["workloads"]
    assert row["image_scaled_down"] and not row["context_cut"] and row["cards"] == 1
    assert row["cost_per_1000_requests"] == pytest.approx(0.25 / row["requests_per_second"])
    assert row["cost_per_hour"] == 0.9 and found.outcomes[0].replica.plan == found.plan
    assert "scaled from the l40s's" in found.caveat


def test_weights_beyond_the_card_change_no_program_and_xla_says_nothing(planned, capfd):
    planner, plan = planned
    settings = replace(SETTINGS, max_image_tokens=512)  # so that something is compiled
    tiny_card = set_up_planner(planner.blueprint, settings, "l4:memory=2GiB")
    assert not tiny_card.should_fit()
    footprint = tiny_card.programs.probe(plan.limits._replace(max_image_tokens=512))
    temporaries = [{each.name: each.temp_bytes for each in x.programs} for x in (footprint, plan)]
    assert temporaries[0]["mixed_4096"] == temporaries[1]["mixed_4096"]
    assert "error in the calculation" not in capfd.readouterr().err


@pytest.mark.matrix
def test_the_command_for_a_target_holds_it_and_one_card_fewer_does_not(folder):
    flags = "--max-image-tokens", 64, "--max-model-len", 8192
    card = "--gpu", "l4:memory=8GiB"

    def profile(workload, *more):
        done = jaxmm("profile", folder, *card, "--workload", workload, *more, "--json")
        return json.loads(done.stdout)

    found = profile("in=7900,out=100,n=40", *flags, "--precisions", "fp8-kv")
    (row,) = found["workloads"]
    assert row["cards"] == row["tensor_parallel_size"] == 2 < 40 / row["requests"]
    served = profile("in=7900,out=100", *row["command"].split()[3:])
    assert served["tensor_parallel_size"] == 2 and served["workloads"][0]["requests"] >= 40
    assert found["other_precisions"]["fp8-kv"]["kv_cache_dtype"] == "fp8"


def outcome_of(planner, workload, price=2.0):
    inputs = StudyInputs("m", {}, [RequestShape.parse(workload)], {"l40s": price})
    with patch.object(planner, "changed", return_value=None):  # or it would compile for two cards
        found = study(inputs, planner)
    return found.to_dict()["workloads"][0]


def test_a_backlog_takes_as_long_as_its_prefills_and_a_deadline_gets_the_fewest_cards(planned):
    planner, plan = planned
    steps = StepModel(planner.programs, plan.limits, rates_of(CARDS["l40s"]))
    prefill = steps.cost(Load(chunks=((4096, 4096),))).total.seconds
    hours = 100_000 * prefill / 3600
    alone = outcome_of(planner, "in=4096,out=1,total=100000")
    assert alone["cards"] == 1 and alone["hours"] == pytest.approx(hours, rel=0.02)
    assert alone["total_cost"] == pytest.approx(2 * alone["hours"])
    few = outcome_of(planner, "in=4096,out=1,total=3")
    assert few["hours"] * 3600 == pytest.approx(3 * prefill, rel=0.02)
    hurried = outcome_of(planner, f"in=4096,out=1,total=100000,hours={hours / 4.5:.6f}")
    assert hurried["cards"] == 5 and hurried["command"].endswith("--data-parallel-size 5")
    assert hurried["hours"] == pytest.approx(hours / 5, rel=0.02)
    assert outcome_of(planner, f"in=4096,total=9,hours={prefill / 7200:.6f}")["cards"] is None


def test_arrivals_wait_as_in_a_queue_with_a_fixed_service_time(planned):
    """Lindley's recursion gives that queue's waits. The step that is scheduled ahead adds none."""
    planner, plan = planned
    model = SpeedModel(planner, plan, rates_of(CARDS["l40s"]))
    shape = RequestShape.parse("in=4096,out=1")
    service = model.speed(shape, 1).first_token_seconds
    waits = [0.0]
    for gap in np.random.default_rng(1).exponential(service / 0.6, 100_000):
        waits.append(max(0.0, waits[-1] + service - gap))
    p95 = service + np.percentile(waits, 95)
    found = model.arrivals(shape, 0.6 / service).first_token_p95_seconds
    assert found == pytest.approx(p95, rel=0.2)

    rate, target = 2 / service, 2.5 * service
    row = outcome_of(planner, f"in=4096,out=1,rate={rate:.3f},first_token={target:.4f}")
    assert row["first_token_p95_seconds"] <= target
    assert model.arrivals(shape, rate / (row["cards"] - 1)).first_token_p95_seconds > target
    assert row["cost_per_hour"] == 2 * row["cards"]
    assert row["cost_per_1000_requests"] == pytest.approx(row["cost_per_hour"] / rate / 3.6, 1e-3)
    assert outcome_of(planner, f"in=4096,rate=1,first_token={service / 2:.4f}")["cards"] is None


def test_a_cached_prefix_is_neither_computed_nor_encoded(planned):
    planner, plan = planned
    rates = rates_of(CARDS["l40s"])
    steps = StepModel(planner.programs, plan.limits, rates)
    model = SpeedModel(planner, plan, rates)
    rest = steps.cost(Load(chunks=((4096, 6144),))).total.seconds
    found = model.speed(RequestShape.parse("in=6144,cached=2048"), 1)
    assert found.first_token_seconds == pytest.approx(rest, rel=0.01)
    one, last_of_three = (
        model.speed(RequestShape.parse(text), 1).first_token_seconds
        for text in ("1024x1024,in=2176,cached=2176", "3x1024x1024,in=128,cached=2176")
    )
    assert last_of_three == pytest.approx(one)
    with pytest.raises(SettingsError, match="more than the prompt's 200 tokens"):
        outcome_of(planner, "in=200,cached=6000")


@pytest.fixture(scope="module")
def too_small(folder):
    """A card on which the weights fit only when they are divided."""
    settings = Settings(
        language_model_only=True, max_model_len=4096, max_num_batched_tokens=512, max_num_seqs=16
    )
    return set_up_planner(open_model(folder, settings), settings, "l4:memory=4GiB")


def test_a_cached_prefix_is_checked_where_one_card_is_too_small(too_small):
    assert not too_small.plan().fits
    with pytest.raises(SettingsError, match="more than the prompt's 2,000 tokens"):
        outcome_of(too_small, "in=2000,cached=6000,out=1,total=1000000")


@pytest.mark.matrix
def test_a_target_that_several_cards_miss_is_not_blamed_on_memory(too_small):
    shape = RequestShape.parse("in=200,out=20,rate=2,first_token=0.001")
    found = study(StudyInputs("m", {}, [shape], {}), too_small)
    assert "would be too slow" in deployment(Row(found, found.outcomes[0]))


def test_an_arriving_video_waits_about_as_long_as_long_video_measured(planned):
    planner, plan = planned
    model = SpeedModel(planner, plan, rates_of(CARDS["l40s"]))
    shape = RequestShape.parse("video=1280x720x60s")
    assert len(planner.video_layouts(plan, shape)[0].indices) == 120
    assert model.decoding_seconds(shape) == pytest.approx(5.4, rel=0.1)
