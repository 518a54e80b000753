"""The machine instructions that a product spends on its weight."""

import pytest

from tests.support import needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.slow]
main_loops = pytest.importorskip("scripts.measurements.main_loops")


def test_int4_at_one_row_takes_few_instructions_for_each_byte():
    loop, code_bytes = main_loops.measure("int4-128", "h100", rows=1)
    assert 64 < len(loop) * 4096 / code_bytes <= 170  # widening alone takes over 64
