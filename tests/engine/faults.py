"""Makes programs fail for memory, in each way that XLA's do."""

from jax.errors import JaxRuntimeError

from jaxmm.runtime.device_state import DeviceState

IN_POOL = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 5520758552 bytes."
OUTSIDE = "RESOURCE_EXHAUSTED: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY"
REAL_CALL = DeviceState.call


class Poisoned:
    """The result of a call that was launched and then failed on the device."""

    def block_until_ready(self):
        raise JaxRuntimeError(IN_POOL)

    def __array__(self, *_, **__):
        raise JaxRuntimeError(IN_POOL)

    def is_ready(self):
        return True

    def copy_to_host_async(self):
        pass

    def delete(self):
        pass

    def is_deleted(self):
        return False


def failing_call(fails, how="refused", message=IN_POOL):
    """A `DeviceState.call` under which a program fails when `fails(state, name, inputs)` says so.

    It is `refused` at launch, or raises having `consumed` what was donated, or fails `later`, which
    spoils its results and those of every program that uses one.
    """

    def call(state, name, *inputs):
        program = state.executables[name].program
        used = [*(state.resident[key] for key in program.reads + program.updates), *inputs]
        inherited = any(isinstance(value, Poisoned) for value in used)
        if not inherited and not fails(state, name, inputs):
            return REAL_CALL(state, name, *inputs)
        if how == "later":
            state.resident.update(dict.fromkeys(program.updates, Poisoned()))
            return Poisoned()
        if how == "consumed":
            before = {key: state.resident[key] for key in program.updates}
            REAL_CALL(state, name, *inputs)
            state.resident.update(before)
        raise JaxRuntimeError(message)

    return call
