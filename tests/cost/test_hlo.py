"""What the cost model reads from programs whose work is known by arithmetic."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxmm import PlanError
from jaxmm.cost.hlo import launches_of
from jaxmm.memory.cards import CARDS, compile_only_mesh
from jaxmm.runtime.compiler_options import compiler_options
from tests.support import needs_gpu_compiler

pytestmark = needs_gpu_compiler


def launches(function, *shapes):
    """Of `function(pool, *inputs) -> (pool, result)`, compiled for an H100."""
    sharding = NamedSharding(compile_only_mesh(CARDS["h100"]), PartitionSpec())
    arguments = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for shape in shapes]
    lowered = jax.jit(function, donate_argnums=0).lower(*arguments)
    return launches_of(lowered.compile(compiler_options()).as_text())


@pytest.mark.parametrize("rows", [1, 32])
def test_a_product_moves_its_operands_and_result_once(rows):
    def multiply(pool, x, weight):
        return pool, x @ weight.T

    [launch] = launches(multiply, (8,), (rows, 512), (1024, 512))
    assert launch.kind == "product"
    assert launch.flops == 2 * rows * 512 * 1024
    assert launch.weight_bytes == 2 * 1024 * 512
    assert launch.bytes == 2 * (rows * 512 + 1024 * 512 + rows * 1024)


def test_a_table_of_which_a_product_reads_one_row_is_not_taken_for_its_matrix():
    def multiply(pool, x, weight, table):
        return pool, (x * table[64:65]) @ weight.T

    [launch] = launches(multiply, (8,), (1, 512), (1024, 512), (8192, 512))
    assert (launch.flops, launch.weight_bytes) == (2 * 512 * 1024, 2 * 1024 * 512)


def test_a_fusion_pays_only_for_the_rows_that_it_reads():
    def read_rows(pool, x):
        return pool, pool[64:68] * x

    [launch] = launches(read_rows, (4096, 256), (4, 256))
    assert (launch.kind, launch.bytes) == ("fusion", 3 * 2 * 4 * 256)


def test_an_update_in_place_pays_only_for_the_rows_that_it_writes():
    def write_rows(pool, x):
        return jax.lax.dynamic_update_slice(pool, x * x, (64, 0)), None

    [launch] = launches(write_rows, (4096, 256), (4, 256))
    assert launch.bytes == 2 * 2 * 4 * 256


def test_a_loop_is_refused_rather_than_counted_once():
    def halve(pool):
        return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, pool), None

    with pytest.raises(PlanError, match="has a loop"):
        launches(halve, (256,))
