"""The products with quantised weights, compiled for absent cards at Qwen3-VL's sizes."""

import pytest

from jaxmm.common.units import MIB, cdiv
from jaxmm.memory.cards import CARDS
from jaxmm.ops.kernel import Site, WeightFormat
from jaxmm.ops.scaled import FEW_ROWS, has_fp8_inputs
from tests.pallas.test_triton_compile import TARGETS, build, choices, compiled, operation

pytestmark = pytest.mark.slow
scaled_tile = pytest.importorskip("jaxmm.pallas.triton.scaled_tile")

FORMATS = {
    "fp8-block": WeightFormat("fp8", 128, 128, fp8_inputs=True),
    "int4-128": WeightFormat("int4", 128),
    "nvfp4": WeightFormat("nvfp4", 16),
    "fp8-channel": WeightFormat("fp8", 0, fp8_inputs=True),
    "int4-32": WeightFormat("int4", 32),
}
PRODUCTS = {
    "dense": Site("scaled_product", "bfloat16", 4096, outputs=12_288),
    "grouped": Site("grouped_product", "bfloat16", 2048, 128, 8, outputs=1536, gated=True),
}


def site_of(product, format, rows, dtype="bfloat16"):
    return PRODUCTS[product]._replace(
        dtype=dtype, weights=FORMATS[format], few_rows=rows <= FEW_ROWS
    )


def check_fits(site, card, choice, rows):
    kernels = build(site, card, choice, rows=rows)
    chip = CARDS[card].chip
    bound = scaled_tile.shared_bytes(site, choice.tiles, chip)
    assert kernels[-1].shared_bytes <= bound <= chip.shared_memory_bytes
    return kernels


def check_default(site, card, rows):
    kernels = check_fits(site, card, choices(site, card)[0], rows)
    assert not any(kernel.spill_bytes for kernel in kernels)
    product = kernels[-1]
    assert "cp.async.cg" in product.ptx and "serialized" not in product.log
    chip = CARDS[card].chip
    multiplies_fp8 = "e4m3.e4m3" in product.ptx or "kind::f8f6f4" in product.ptx
    assert multiplies_fp8 == (site.weights.kind == "fp8" and chip.capability >= 89)
    assert multiplies_fp8 == has_fp8_inputs(site.weights, site.dtype, chip)
    if multiplies_fp8:  # each tile's sum is added in float32, apart from the tensor cores'
        adds_in_pairs = chip.capability == 120 and "add.f32x2" in product.ptx
        assert "fma.rn.f32" in product.ptx or adds_in_pairs
    if chip.capability == 90:
        assert "wgmma.mma_async" in product.ptx
    return product


@pytest.mark.parametrize(
    ("card", "product", "format", "rows"),
    [
        *(("h100", "dense", format, 1) for format in list(FORMATS)[:3]),
        ("h100", "dense", "int4-128", 4096),
        ("h100", "dense", "nvfp4", 4096),
        ("h100", "grouped", "fp8-block", 4096),
        ("l4", "dense", "fp8-channel", 1),
        ("a100-80gb", "dense", "fp8-block", 4096),
        ("b200", "grouped", "nvfp4", 16),
    ],
)
def test_default_tiles(card, product, format, rows):
    check_default(site_of(product, format, rows), card, rows)


def resident_blocks(kernel, tiles, chip):
    """By CUDA's rules: registers go in eights, and the system takes 1 KiB for each block."""
    registers = cdiv(kernel.registers, 8) * 8 * 32 * tiles.warps
    by_memory = (chip.shared_memory_bytes + 1024) // (kernel.shared_bytes + 1024)
    return min(65_536 // registers, by_memory)


@pytest.mark.parametrize(
    ("format", "dtype", "width", "outputs"),
    [
        ("fp8-block", "bfloat16", 4096, 6144),
        *(
            pytest.param(format, *shape, marks=pytest.mark.matrix)
            for format in ("fp8-block", "fp8-channel")
            for shape in (
                ("bfloat16", 12_288, 4096),
                ("bfloat16", 3584, 37_888),
                ("bfloat16", 29_568, 8192),
                ("float16", 2048, 5120),
            )
        ),
    ],
)
def test_an_fp8_prefill_on_hopper_runs_two_blocks_an_sm(format, dtype, width, outputs):
    """One block's scaling then overlaps the other's wgmma."""
    site = site_of("dense", format, 4096, dtype)._replace(width=width, outputs=outputs)
    tiles = choices(site, "h100")[0].tiles
    assert (tiles.rows, tiles.columns) == (128, 128)  # a smaller tile would read more from L2
    assert resident_blocks(check_default(site, "h100", 4096), tiles, CARDS["h100"].chip) == 2


@pytest.mark.parametrize(
    ("card", "product", "format"),
    [
        ("l4", "dense", "int4-128"),
        *(
            pytest.param(card, product, "int4-32", marks=pytest.mark.matrix)
            for card in ("a100-80gb", "a6000", "l4", "h100")
            for product in PRODUCTS
            if (card, product) != ("a100-80gb", "grouped")  # where only a trial would choose so
        ),
    ],
)
def test_an_int4_prefill_widens_each_weight_of_a_tile_once(card, product, format):
    site = site_of(product, format, 4096)
    tiles = choices(site, card)[0].tiles
    pairs = check_default(site, card, 4096).ptx.count("lop3.b32 both")  # of a thread, in a turn
    assert tiles.rows == 128  # a tile of fewer rows would share each widening among fewer
    assert 2 * pairs * 32 * tiles.warps == tiles.columns * tiles.depth * tiles.unroll


@pytest.mark.parametrize("format", list(FORMATS)[:3])
def test_a_product_makes_no_wide_copy_of_its_matrix(format):
    program = compiled(*operation(site_of("dense", format, 16), "h100", rows=16))
    assert program.memory_analysis().temp_size_in_bytes < 4 * MIB  # a copy would be 96


@pytest.mark.matrix
@pytest.mark.parametrize("card", TARGETS)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("product", "rows", "dtype"),
    [
        ("dense", 1, "bfloat16"),
        ("dense", 256, "float16"),
        ("dense", 4096, "bfloat16"),
        ("grouped", 16, "float16"),
        ("grouped", 4096, "bfloat16"),
    ],
)
def test_default_tiles_on_every_card(card, format, product, rows, dtype):
    check_default(site_of(product, format, rows, dtype), card, rows)


@pytest.mark.matrix
@pytest.mark.parametrize("card", ["a100-80gb", "l4", "h100", "b200"])
@pytest.mark.parametrize("format", list(FORMATS)[:3])
@pytest.mark.parametrize("rows", [256, 4096])
def test_every_other_candidate_fits(card, format, rows):
    site = site_of("dense", format, rows)
    for choice in choices(site, card)[1:]:
        check_fits(site, card, choice, rows)
    site = site._replace(dtype="float32")
    check_fits(site, card, choices(site, card)[0], rows)
