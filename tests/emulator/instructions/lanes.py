"""Instructions that pass values between the lanes of a warp."""

import numpy as np

from tests.emulator.faults import UnknownInstruction, UnwrittenRead
from tests.emulator.scalars import DTYPES
from tests.emulator.warpgroup import WARP

_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _in_whole_warps(op, members, execute):
    """`members` is the mask of the lanes that execute the instruction together."""
    op.together = WARP
    masks = op.source(members, "s32")

    def checked(warpgroup):
        if (warpgroup.of_active(masks(warpgroup)) != -1).any():
            raise UnknownInstruction("a mask that leaves out some lanes is not modelled")
        execute(warpgroup)

    return checked


def _shuffle(op):
    mode = op.require("up", "down", "bfly", "idx")
    op.require("b32")
    target, value, distance, limits, members = op.operands(5)
    target, _, found_target = target.partition("|")
    value, distance = op.source(value, "b32"), op.source(distance, "s32")
    clamp, segment_mask = op.number(limits) & 31, op.number(limits) >> 8 & 31
    thread = np.arange(op.size)
    lane = thread % WARP
    first = lane & segment_mask
    limit = first | clamp & ~segment_mask
    find_lane = {
        "up": lambda b: lane - b,
        "down": lambda b: lane + b,
        "bfly": lambda b: lane ^ b,
        "idx": lambda b: first | b & ~segment_mask,
    }[mode]

    def execute(warpgroup):
        other = find_lane(distance(warpgroup) & 31)
        found = other >= limit if mode == "up" else other <= limit
        other = np.where(found, thread - lane + other, thread)
        if warpgroup.active is not None and not warpgroup.active[other[warpgroup.active]].all():
            raise UnwrittenRead("a shuffle reads from a lane that does not execute it")
        warpgroup.set(target, value(warpgroup)[other])
        if found_target:
            warpgroup.set(found_target, found)

    return _in_whole_warps(op, members, execute)


def _reduce(op):
    function = _REDUCTIONS[op.require(*_REDUCTIONS)]
    type = op.require("u32", "s32", "b32")
    target, value, members = op.operands(3)
    value = op.source(value, type)

    def execute(warpgroup):
        if warpgroup.active is not None:
            lanes = warpgroup.active.reshape(-1, WARP).sum(axis=1)
            if (lanes % WARP).any():
                raise UnwrittenRead("a reduction reads from a lane that does not execute it")
        totals = function.reduce(value(warpgroup).reshape(-1, WARP), axis=1, dtype=DTYPES[type])
        warpgroup.set(target, totals.repeat(WARP))

    return _in_whole_warps(op, members, execute)


def _elect(op):
    """PTX leaves open which lane is chosen. Here it is the first active one."""
    targets, members = op.operands(2)
    leader_target, chosen_target = targets.split("|")
    lane = np.arange(op.size) % WARP

    def execute(warpgroup):
        leaders = np.zeros(op.size, np.uint32)
        if warpgroup.active is not None:
            leaders[:] = warpgroup.active.reshape(-1, WARP).argmax(axis=1).repeat(WARP)
        warpgroup.set(leader_target, leaders)
        warpgroup.set(chosen_target, lane == leaders)

    return _in_whole_warps(op, members, execute)


def _gather_lanes(op):
    """`bar.warp.sync`. A warp is one agent, so there is no clock to pass on."""
    (members,) = op.operands(1)
    return _in_whole_warps(op, members, lambda warpgroup: None)


FAMILIES = {
    "shfl.sync": _shuffle,
    "redux.sync": _reduce,
    "elect.sync": _elect,
    "bar.warp.sync": _gather_lanes,
}
