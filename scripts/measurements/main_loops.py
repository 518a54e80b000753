"""Counts the machine instructions in the main loop of each quantised product. It needs no GPU.

    scripts/run python -m scripts.measurements.main_loops [--rows 1] [--gpu h100] [FORMAT ...]

A count is for one warp and one turn of the loop, in which the block reads a tile of the weight.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import triton

from jaxmm.common.compilers import find_ptxas
from jaxmm.pallas.triton import scaled_tile
from tests.pallas.test_quantised_compile import FORMATS, site_of
from tests.pallas.test_triton_compile import build, choices

_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\d\s+)?(\w+)(.*);")


def machine_code(ptx):
    target = re.search(r"^\.target (\w+)", ptx, re.MULTILINE)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        assemble = [find_ptxas().path, f"-arch={target}", "kernel.ptx", "-o", "kernel.cubin"]
        subprocess.run(assemble, cwd=folder, check=True)
        disassemble = [triton.knobs.nvidia.nvdisasm.path, "-c", "kernel.cubin"]
        return subprocess.check_output(
            disassemble, cwd=folder, text=True, stderr=subprocess.DEVNULL
        )


def main_loop(ptx):
    """The names of the instructions in the shortest loop that multiplies matrices."""
    names = []
    labels = {}
    loops = []
    for line in machine_code(ptx).splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(names)
        elif instruction := _INSTRUCTION.match(line):
            names.append(instruction[1])
            target = re.search(r"\.L_x_\d+", instruction[2])
            if instruction[1] == "BRA" and target and target[0] in labels:
                loops.append(names[labels[target[0]] :])
    return min((loop for loop in loops if any(name.endswith("MMA") for name in loop)), key=len)


def measure(format, card, rows):
    """The loop's instructions, and the bytes of codes that a turn reads."""
    site = site_of("dense", format, rows)
    tiles = choices(site, card)[0].tiles
    codes = tiles.columns * scaled_tile.depth(site.weights, tiles) * tiles.unroll
    code_bytes = codes if site.weights.kind == "fp8" else codes // 2
    return main_loop(build(site, card, rows=rows)[-1].ptx), code_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*", default=list(FORMATS))
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--gpu", default="h100")
    arguments = parser.parse_args()
    for format in arguments.formats:
        loop, code_bytes = measure(format, arguments.gpu, arguments.rows)
        commonest = ", ".join(f"{count} {name}" for name, count in Counter(loop).most_common(20))
        print(f"{format}: {len(loop)} instructions for {code_bytes:,} bytes ({commonest})")


if __name__ == "__main__":
    main()
