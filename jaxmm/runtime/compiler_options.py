"""The options under which XLA compiles every GPU program."""

from typing import Any

_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL"


def compiler_options(
    *, graph_loops: bool = False, graph_collectives: bool = False
) -> dict[str, Any]:
    """XLA's options for any GPU program, be it a server's, a forecast's or a trial's."""
    options: dict[str, Any] = {
        # Without a card XLA cannot tune its own Triton products, and picks poor tiles.
        "xla_gpu_enable_triton_gemm": False,
        # Tuning would time each product and fusion at every first start. cuBLAS's own first choice
        # is what PyTorch runs too, and a forecast, which cannot tune, then has the same programs.
        "xla_gpu_autotune_level": 0,
        # Programs already compile side by side. More threads within one only add to the work.
        "xla_gpu_force_compilation_parallelism": 1,
        # A slice fused into a kernel's call would cut the step's CUDA graph at every layer.
        "xla_gpu_enable_dynamic_slice_fusion": False,
        # With no card XLA cannot size CUB's scratch space, so a forecast would sort differently.
        "xla_gpu_enable_cub_radix_sort": False,
        # To join two products that share an input, XLA would concatenate their weights every step.
        "xla_gpu_dot_merger_threshold_mb": 0,
        # It would estimate each fusion's time to order the step, whose layers leave it no choice.
        "xla_gpu_enable_analytical_sol_latency_estimator": False,
        # A full pool is the plan, and XLA would take it for a reason to recompute values. It also
        # counts a pool that layers share several times over, so no higher limit would stop it.
        "xla_disable_hlo_passes": "rematerialization",
    }
    also_in_graphs = []
    if graph_loops:  # outside a graph, each turn of a loop makes the host wait for the device
        also_in_graphs += ["CONDITIONAL", "WHILE"]
    if graph_collectives:  # or they would cut a step's graph twice a layer
        also_in_graphs += ["COLLECTIVES"]
    if also_in_graphs:
        options["xla_gpu_enable_command_buffer"] = ",".join([_IN_GRAPHS, *also_in_graphs])
    return options
