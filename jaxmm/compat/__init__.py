"""Every use of JAX's and Triton's private parts, and every check of their versions.

Workarounds that need only public interfaces, such as a compiler option or an optimisation barrier,
stay beside the code that they serve, each with its reason.
"""

from jaxmm.compat.direct_call import direct_call
from jaxmm.compat.jax_versions import (
    HAS_MOSAIC_INTERPRETER,
    ONE_ROW_COPIES_WEIGHTS,
    mosaic_interpreter,
)
from jaxmm.compat.mosaic_call import MosaicCall, lower_mosaic
from jaxmm.compat.startup import (
    HOW_TO_USE_THE_CPU,
    POOL_VARIABLES,
    has_nvidia_driver,
    jax_gpu_indices,
    jax_has_started,
    keep_to_gpus,
    keep_to_the_cpu,
    start_jax,
)
from jaxmm.compat.toolchain import use_the_wheels_tools
from jaxmm.compat.triton_compiler import PTX_VERSION, jax_triton
from jaxmm.compat.triton_interpreter import interpret_triton
