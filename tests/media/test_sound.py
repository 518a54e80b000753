"""Sound is heard at its own time, through joins, damage and headers that could not know."""

import numpy as np
import pytest

from jaxmm import RequestError
from tests.clips import RATE, beep_starts, beeps, chirps, recording, wav, zeroed
from tests.media.clip_support import samples_of


@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"muxing": {"write_xing": "0", "id3v2_version": "0"}},
        {"format": "adts", "codec": "aac"},
        {"format": "mpegts", "codec": "aac"},
    ],
    ids=str,
)
def test_joined_recordings_at_different_rates_are_heard_in_a_row(encoding):
    halves = [recording(beeps(4, [1, 3], rate), rate, **encoding) for rate in (44_100, 48_000)]
    starts = beep_starts(samples_of(b"".join(halves)))
    assert starts == pytest.approx([1, 3, 5, 7], abs=0.1)  # each encoder pads its ends
    assert starts[3] - starts[2] == pytest.approx(2, abs=0.002)


@pytest.mark.parametrize("stated", [0, 2_000_000_000, 0x7FFFFFFF - 36])
def test_a_streamed_wav_is_heard_whatever_length_it_states(stated):
    data = bytearray(wav(chirps(1)))
    data[4:8] = (stated + 36).to_bytes(4, "little")
    data[40:44] = stated.to_bytes(4, "little")
    np.testing.assert_array_equal(samples_of(data), chirps(1) / 32768)


def test_a_damaged_packet_is_silence_and_moves_nothing(caplog):
    data = recording(beeps(4, [0.5, 3], 48_000), 48_000, format="mp4", codec="aac")
    assert beep_starts(samples_of(zeroed(data, [70]))) == pytest.approx([0.5, 3], abs=0.002)
    assert "Skipped 1 damaged packet(s)" in caplog.text
    with pytest.raises(RequestError, match=r"the sound is damaged: 150 of its \d+ packets"):
        samples_of(zeroed(data, range(10, 160)))


def test_a_flac_that_is_cut_short_is_refused():
    data = recording(chirps(4).astype(np.float32) / 32768, format="flac", codec="flac")
    assert len(samples_of(data)) == 4 * RATE
    with pytest.raises(RequestError, match="cut short"):
        samples_of(data[: len(data) * 2 // 3])
