"""What a model family must say about sound: how many tokens it takes, and its features."""

from abc import abstractmethod

import numpy as np

from jaxmm.media.parts import AUDIO
from jaxmm.media.processor import Crop, Processor


class AudioProcessor(Processor):
    """The features behind one embedding are the channels of its one patch."""

    kind = encoder = AUDIO
    pixel_type = np.float32
    patch_size = merge = 1
    rate: int  # samples a second

    @abstractmethod
    def embeddings(self, samples: int) -> int: ...

    @abstractmethod
    def crops(self, samples: np.ndarray) -> list[Crop]:
        """Windows that attend only within themselves. The last one's last rows may be padding."""

    def fixed_crop(self, still: Crop) -> Crop:
        seconds = np.arange(self.rate, dtype=np.float32) / self.rate
        rising_tone = np.sin(2000 * np.pi * seconds**2)
        return self.crops(rising_tone)[0]
