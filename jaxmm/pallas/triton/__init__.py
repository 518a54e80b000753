"""The Triton kernels, by operation. They serve Ampere and later."""

from jaxmm.ops.kernel import Kernel
from jaxmm.pallas.triton import (
    activations,
    attention_tiles,
    decode,
    delta,
    delta_conv,
    delta_prefill,
    experts,
    low_rank,
    norms,
    prefill,
    product,
    rotary,
    router_norm,
    routing,
    sampler,
    scaled_tile,
    vit,
)

KERNELS: dict[str, Kernel] = {
    "vit_attention": Kernel(vit.vit_attention, attention_tiles.vit),
    "prefill_attention": Kernel(
        prefill.prefill_attention, attention_tiles.prefill, flops_factor=prefill.flops_factor
    ),
    "decode_attention": Kernel(decode.decode_attention, attention_tiles.decode, decode.extra_bytes),
    "rotary_kv_write": Kernel(rotary.rotary_kv_write, rotary.tilings),
    "rms_norm": Kernel(norms.rms_norm, norms.tilings),
    "layer_norm": Kernel(norms.layer_norm, norms.tilings),
    "gelu": Kernel(activations.gelu, activations.tilings),
    "gated_silu": Kernel(activations.gated_silu, activations.tilings),
    "gated_gelu": Kernel(activations.gated_gelu, activations.tilings),
    "scaled_product": Kernel(product.scaled_product, scaled_tile.tilings, product.extra_bytes),
    "router_norm": Kernel(router_norm.router_norm, router_norm.tilings),
    "route": Kernel(routing.route, routing.tilings),
    "grouped_product": Kernel(experts.grouped_product, experts.tilings, experts.extra_bytes),
    "add_low_rank": Kernel(low_rank.add_low_rank, low_rank.tilings, low_rank.extra_bytes),
    "delta_conv": Kernel(delta_conv.delta_conv, delta_conv.tilings),
    "delta_prefill": Kernel(
        delta_prefill.delta_prefill, delta_prefill.tilings, delta_prefill.extra_bytes
    ),
    "delta_decode": Kernel(delta.delta_decode, delta.tilings),
    "delta_verify": Kernel(delta.delta_verify, delta.tilings),
    "sample": Kernel(sampler.sample, sampler.tilings, sampler.extra_bytes),
}
