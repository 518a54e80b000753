"""Attention for Hopper in Pallas Mosaic GPU, by operation."""

from jaxmm.pallas.kernel import Kernel
from jaxmm.pallas.mosaic import vit

KERNELS: dict[str, Kernel] = {
    "vit_attention": Kernel(vit.vit_attention, vit.tilings),
}
