"""Launches a step's calls of the encoders, and makes them smaller if they run short of memory."""

import logging
from collections import defaultdict, deque
from typing import NamedTuple

import jax

from jaxmm.runtime.device_state import DeviceState, succeeded
from jaxmm.runtime.shortage import shortage
from jaxmm.scheduler.buckets import Buckets
from jaxmm.scheduler.step import PlacedUnit, Step
from jaxmm.scheduler.vision_packing import PlacedCrop, pack_vision, placed_crops

logger = logging.getLogger("jaxmm")


class PendingCall(NamedTuple):
    """A vision call whose outcome is not yet known."""

    crops: list[PlacedCrop]
    receipt: jax.Array | None  # raises if it failed on the device; None if it failed to launch


class VisionRunner:
    def __init__(self, state: DeviceState, buckets: Buckets) -> None:
        self.patches = 0  # that have been launched
        self.padded_patches = 0
        self.batch_patches = buckets.most_patches  # the most packed into one call
        self._state = state
        self._buckets = buckets
        self._lost_images: set[bytes] = set()  # the digests of those that failed alone
        self._pending: deque[list[PendingCall]] = deque(maxlen=2)  # of each step in flight

    @property
    def newest_calls(self) -> list[PendingCall]:
        """Those of the latest `encode`. Clear the list once that step has succeeded."""
        return self._pending[-1]

    def encode(self, step: Step) -> None:
        """Launches the calls of one step. Each has the crops of one encoder and one adapter."""
        calls: list[PendingCall] = []
        self._pending.append(calls)
        together: dict[tuple[str, int], list[PlacedUnit]] = defaultdict(list)
        for placed in step.encodes:
            together[placed.image.encoder, step.cache.slot_of(placed.image.adapter)].append(placed)
        for (encoder, adapter_slot), images in together.items():
            self._launch(encoder, adapter_slot, images, calls)

    def blame(self) -> bool:
        """After a shortage: whether a vision call caused it. Such a call is then avoided."""
        for calls in self._pending:
            for crops, receipt in calls:
                # The first to fail is the cause, since later ones inherit its error.
                if receipt is None or not succeeded(receipt):
                    self._shrink_batch(crops)
                    return True
        return False

    def take_lost_images(self) -> set[bytes]:
        """The digests of the images that have failed alone since the last call of this."""
        lost = self._lost_images
        self._lost_images = set()
        return lost

    def forget_pending(self) -> None:
        self._pending.clear()

    def _launch(
        self, encoder: str, adapter_slot: int, images: list[PlacedUnit], calls: list[PendingCall]
    ) -> None:
        buckets = self._buckets.encoders[encoder]
        waiting = placed_crops(images, buckets)
        while waiting:
            count, pixels, buffer = pack_vision(waiting, buckets, self.batch_patches, adapter_slot)
            crops = waiting[:count]
            if calls:  # the plan counts one call's pixels for each step in flight
                self._state.resident["images"].block_until_ready()
            try:
                receipt = self._state.call(f"{encoder}_{len(pixels)}", pixels, buffer)
            except Exception as error:
                if shortage(error) != "pool" or self._state.resident["images"].is_deleted():
                    calls.append(PendingCall(crops, None))
                    raise
                self._shrink_batch(crops)  # nothing was consumed, so the step can go on
                waiting = [crop for crop in waiting if crop.digest not in self._lost_images]
                continue
            calls.append(PendingCall(crops, receipt))
            self.patches += _patches(crops)
            self.padded_patches += len(pixels)
            waiting = waiting[count:]

    def _shrink_batch(self, crops: list[PlacedCrop]) -> None:
        patches = _patches(crops)
        if len(crops) == 1:
            self._lost_images.add(crops[0].digest)
            outcome = "It held a single crop, whose request fails."
        else:
            self.batch_patches = min(self.batch_patches, patches // 2)
            outcome = f"From now on a batch packs at most {self.batch_patches:,}."
        logger.warning(f"A vision batch of {patches:,} patches ran out of memory. {outcome}")


def _patches(crops: list[PlacedCrop]) -> int:
    return sum(len(placed.crop.pixels) for placed in crops)
