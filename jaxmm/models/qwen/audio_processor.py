"""Qwen3-Omni's sound, as Whisper's log-mel features, cut into chunks and windows.

A frame is 10 ms. The convolutions see a chunk of 100 frames on its own, and make it 13 embeddings.
Attention spans a window of 8 chunks, which is a crop. Each embedding's row carries 8 frames, so a
chunk's 13 rows hold its 100 frames and 4 of padding.
"""

from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxmm.common.units import cdiv
from jaxmm.errors import RequestError
from jaxmm.isolation.turns import pause
from jaxmm.media.audio import AudioProcessor
from jaxmm.media.processor import Crop, CropSizes, LargestImage
from jaxmm.model_files.folder import ModelFolder, require
from jaxmm.models.qwen.config import read_config

AUDIO_START = "<|audio_start|>"
AUDIO_END = "<|audio_end|>"
CHUNK_FRAMES = 100
ROW_FRAMES = 8
CHUNK_ROWS = cdiv(CHUNK_FRAMES, ROW_FRAMES)
_FFT_SAMPLES = 400
_HOP_SAMPLES = 160
_DECADES = 8  # the features' range, down from the loudest
_FRAMES_AT_ONCE = 4096
# The convolutions take 10 MB a chunk, and four windows are enough to keep a card busy.
_WINDOWS_AT_ONCE = 4


class OmniAudioProcessor(AudioProcessor):
    placeholder = token = "<|audio_pad|>"
    inline = AUDIO_START + token + AUDIO_END
    rate = 16_000

    def __init__(self, folder: ModelFolder) -> None:
        config = read_config(folder).audio_config
        require("an audio tower", config, n_window=CHUNK_FRAMES // 2)
        require(
            "a feature extractor",
            folder.audio_settings,
            sampling_rate=self.rate,
            n_fft=_FFT_SAMPLES,
            hop_length=_HOP_SAMPLES,
            feature_size=config.num_mel_bins,
            dither=0,
        )
        self._mels = config.num_mel_bins
        self._window_chunks = config.n_window_infer // CHUNK_FRAMES
        self.channels = ROW_FRAMES * self._mels

    def embeddings(self, samples: int) -> int:
        if samples < _FFT_SAMPLES:
            raise RequestError(f"the sound is under {1000 * _FFT_SAMPLES // self.rate} ms long")
        return _embeddings(samples // _HOP_SAMPLES)

    def crops(self, samples: np.ndarray) -> list[Crop]:
        features = self._features(samples)
        step = self._window_chunks * CHUNK_FRAMES
        # A last chunk is padded to the length of the others, but a lone one is not.
        chunk_frames = min(len(features), CHUNK_FRAMES)
        return [
            self._crop(features[start : start + step], chunk_frames)
            for start in range(0, len(features), step)
        ]

    def crop_sizes(self, largest: LargestImage) -> CropSizes:
        rows = self._window_chunks * CHUNK_ROWS
        return CropSizes(rows, rows, Fraction(1), most_packed=_WINDOWS_AT_ONCE * rows)

    def _crop(self, features: np.ndarray, chunk_frames: int) -> Crop:
        """A row's place is the length of its chunk. The padding rows get a window of their own."""
        chunks = cdiv(len(features), CHUNK_FRAMES)
        rows = chunks * CHUNK_ROWS
        whole = np.pad(features, ((0, chunks * CHUNK_FRAMES - len(features)), (0, 0)))
        spare = CHUNK_ROWS * ROW_FRAMES - CHUNK_FRAMES
        by_chunk = np.pad(whole.reshape(chunks, CHUNK_FRAMES, -1), ((0, 0), (0, spare), (0, 0)))
        live = _embeddings(len(features))
        places = np.full((rows, 4), chunk_frames, np.int32)
        return Crop(by_chunk.reshape(rows, -1), places, np.array([live, rows - live], np.int32))

    def _features(self, samples: np.ndarray) -> np.ndarray:
        """float32[frames, mels].

        transformers' `spectrogram` loops over the frames in Python, and cannot pause. It also holds
        all their spectra at once, which for an hour of sound is over a gigabyte.
        """
        centred = np.pad(samples, _FFT_SAMPLES // 2, mode="reflect")
        frames = sliding_window_view(centred, _FFT_SAMPLES)[::_HOP_SAMPLES][:-1]
        hann = np.hanning(_FFT_SAMPLES + 1)[:-1]
        features = np.empty((len(frames), self._mels), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            pause()
            some = slice(start, start + _FRAMES_AT_ONCE)
            power = np.abs(np.fft.rfft(frames[some] * hann)) ** 2
            features[some] = np.log10(np.maximum(power @ self._mel_filters, 1e-10))
        np.maximum(features, features.max() - _DECADES, out=features)
        features += 4
        features /= 4
        return features

    @cached_property
    def _mel_filters(self) -> np.ndarray:
        from transformers.audio_utils import mel_filter_bank

        bins = 1 + _FFT_SAMPLES // 2
        return mel_filter_bank(bins, self._mels, 0, self.rate / 2, self.rate, "slaney", "slaney")


def _embeddings(frames: int) -> int:
    chunks, rest = divmod(frames, CHUNK_FRAMES)
    return chunks * CHUNK_ROWS + cdiv(rest, ROW_FRAMES)
