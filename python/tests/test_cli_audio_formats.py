"""The CLI returns every sample of an audio file, from a path or from stdin, or reports an error."""

import io
import struct
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import soundfile
from conftest import Cli
from numpy.testing import assert_allclose, assert_array_equal
from numpy.typing import NDArray

FIXTURE_DIRECTORY = Path(__file__).parent / "audio"
NOISE = np.random.default_rng(0).integers(-8000, 8000, 40_000).astype(np.float32) / 32768
# Two decoders of a lossy format agree to within one 16-bit quantization step.
LOSSY_TOLERANCE = 2**-15
MP3_FRAME_SAMPLES = 576
MP3_DELAY = 1105
ID3V1_TAG = b"TAG" + bytes(125)
# Its body imitates frame headers, as cover art can.
ID3V2_TAG = b"ID3\4\0\0\0\0\4\0" + b"\xff\xf3\x18\xc0".ljust(32, b"x") * 16


def encode_audio(container: str, encoding: str | None = None, samples: Any = NOISE) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, samples, 16000, encoding, format=container)
    return file.getvalue()


def decode_reference(contents: bytes) -> NDArray[Any]:
    return np.asarray(soundfile.read(io.BytesIO(contents), dtype="float32")[0])


def decode_with_cli(cli: Cli, contents: bytes, allow_stdin: bool = True) -> NDArray[Any]:
    """Returns the samples of `contents`, which must be equal from a path and from stdin."""
    Path("audio").write_bytes(contents)
    cli.run_json("run mono -i audio -o file.npy")
    if allow_stdin:
        result = cli.run("stream mono -i - -o piped.npy --chunk 4096", contents)
        assert result.returncode == 0, result.stderr.decode()
        assert_array_equal(np.load("piped.npy"), np.load("file.npy"), strict=True)
    return np.asarray(np.load("file.npy")[0])


def assert_rejected(cli: Cli, contents: bytes, cause: str) -> None:
    Path("bad.audio").write_bytes(contents)
    cli.assert_fails("run mono -i bad.audio -o y.npy", 1, "bad.audio", cause)
    cli.assert_fails("stream mono -i - -o y.npy --chunk 4096", 1, cause, stdin=contents)


def replace_bytes(contents: bytes, offset: int, replacement: bytes) -> bytes:
    return contents[:offset] + replacement + contents[offset + len(replacement) :]


def clear_flac_length(contents: bytes) -> bytes:
    """Sets the sample count in STREAMINFO to 0, as an encoder that writes to a pipe does."""
    return replace_bytes(contents, 22, bytes(4))


@pytest.mark.parametrize(
    ("container", "encoding"),
    [("RF64", "PCM_24"), ("RF64", "FLOAT"), ("AIFF", "PCM_16"), ("AIFF", "FLOAT"), ("FLAC", None)],
)
def test_lossless_formats_are_exact(cli: Cli, container: str, encoding: str | None) -> None:
    contents = encode_audio(container, encoding)
    assert_array_equal(decode_with_cli(cli, contents), decode_reference(contents))


@pytest.mark.parametrize("encoding", ["PCM_16", "FLOAT"])
@pytest.mark.parametrize(
    ("riff_len", "data_len"),
    [(0, 0), (36, 0), (None, 0), (0x7FFFF024, 0x7FFFF000), (2**32 - 1, 2**32 - 1)],
)
def test_wav_with_placeholder_lengths(
    cli: Cli, encoding: str, riff_len: int | None, data_len: int
) -> None:
    header, _, data = encode_audio("WAV", encoding)[8:].partition(b"data")
    if b"fact" in header:
        header = replace_bytes(header, header.index(b"fact") + 8, struct.pack("<I", 0x1FFFFC00))
    odd_chunk = b"note" + struct.pack("<I", 70_001) + bytes(70_002)
    body = header + odd_chunk + b"data" + struct.pack("<I", data_len) + data[4:]
    contents = b"RIFF" + struct.pack("<I", len(body) if riff_len is None else riff_len) + body
    assert_array_equal(decode_with_cli(cli, contents), NOISE)


def test_aiff_with_placeholder_lengths(cli: Cli) -> None:
    contents = replace_bytes(encode_audio("AIFF"), 4, bytes(4))
    for data_len in (0, 0x7F000008):
        piped = replace_bytes(contents, contents.index(b"SSND") + 4, struct.pack(">I", data_len))
        assert_array_equal(decode_with_cli(cli, piped), NOISE)


def test_aiff_with_samples_before_the_format_chunk(cli: Cli) -> None:
    contents = encode_audio("AIFF")
    offset = contents.index(b"SSND")
    reordered = contents[:12] + contents[offset:] + contents[12:offset]
    assert_array_equal(decode_with_cli(cli, reordered, allow_stdin=False), NOISE)


@pytest.mark.parametrize("sample_count", [0, 101])
def test_metadata_after_wav_samples_is_not_decoded(cli: Cli, sample_count: int) -> None:
    contents = encode_audio("WAV", "PCM_U8", NOISE[:sample_count])
    actual = decode_with_cli(cli, contents + b"LIST\4\0\0\0INFO")
    assert_array_equal(actual, decode_reference(contents))


def test_flac_without_a_length_or_with_id3_tags(cli: Cli) -> None:
    contents = encode_audio("FLAC")
    assert_array_equal(decode_with_cli(cli, clear_flac_length(contents)), NOISE)
    tagged = ID3V2_TAG + contents + ID3V1_TAG
    assert_array_equal(decode_with_cli(cli, tagged, allow_stdin=False), NOISE)


@pytest.mark.parametrize(
    "name", ["aac.m4a", "fragmented.m4a", "alac.m4a", "flac.oga", "no_xing.mp3"]
)
def test_fixtures_match_ffmpeg(cli: Cli, name: str) -> None:
    actual = decode_with_cli(cli, (FIXTURE_DIRECTORY / name).read_bytes())
    expected = np.fromfile(FIXTURE_DIRECTORY / f"{name}.f32", np.float32)
    assert_allclose(actual, expected, rtol=0, atol=LOSSY_TOLERANCE)


def test_mp3_without_a_xing_header_is_not_cut_to_an_estimated_length(cli: Cli) -> None:
    # The bit rate of the first frames is far above the average.
    contents = encode_audio("MP3", samples=np.concatenate([NOISE, np.zeros(80_000)]))
    expected = decode_reference(contents)
    actual = decode_with_cli(cli, contents[contents.index(b"\xff\xf3", 200) :])
    assert len(actual) % MP3_FRAME_SAMPLES == 0
    assert_allclose(actual[MP3_DELAY:][: len(expected)], expected, rtol=0, atol=LOSSY_TOLERANCE)


@pytest.mark.parametrize("tags", [b"", ID3V1_TAG + ID3V2_TAG], ids=["untagged", "tagged"])
def test_concatenated_mp3_files_are_both_decoded(cli: Cli, tags: bytes) -> None:
    contents = encode_audio("MP3")
    expected = decode_reference(contents)
    assert len(decode_with_cli(cli, contents + tags)) == len(expected)
    actual = decode_with_cli(cli, contents + tags + contents)
    # The first file's padding is kept, and so is the second one's Xing frame if no tag precedes it.
    frame_count = -(-(MP3_DELAY + len(expected)) // MP3_FRAME_SAMPLES) + (not tags)
    for start in (0, frame_count * MP3_FRAME_SAMPLES):
        assert_allclose(actual[start:][: len(expected)], expected, rtol=0, atol=LOSSY_TOLERANCE)


def test_chained_ogg_streams_are_both_decoded(cli: Cli) -> None:
    files = [encode_audio("OGG", samples=samples) for samples in (NOISE, NOISE[:9000])]
    expected = np.concatenate([decode_reference(contents) for contents in files])
    assert_allclose(decode_with_cli(cli, b"".join(files)), expected, rtol=0, atol=LOSSY_TOLERANCE)


@pytest.mark.parametrize("container", ["WAV", "RF64", "AIFF", "FLAC", "MP3", "OGG"])
def test_truncated_file_is_rejected(cli: Cli, container: str) -> None:
    assert_rejected(cli, encode_audio(container)[:-1001], "cut off")


@pytest.mark.parametrize("container", ["FLAC", "MP3", "OGG"])
@pytest.mark.parametrize("fraction", [0.5, 0.9])
def test_damaged_frames_are_rejected(cli: Cli, container: str, fraction: float) -> None:
    contents = encode_audio(container)
    damaged = replace_bytes(contents, int(len(contents) * fraction), bytes(1000))
    assert_rejected(cli, damaged, "damaged")


def test_damaged_last_frame_of_flac_without_a_length_is_rejected(cli: Cli) -> None:
    assert_rejected(cli, clear_flac_length(encode_audio("FLAC"))[:-10], "damaged")


def test_truncated_m4a_is_rejected(cli: Cli) -> None:
    for name in ("aac.m4a", "fragmented.m4a"):
        assert_rejected(cli, (FIXTURE_DIRECTORY / name).read_bytes()[:-400], "cut off")


def test_concatenated_wav_files_are_rejected(cli: Cli) -> None:
    assert_rejected(cli, encode_audio("WAV") * 2, "second file")


@pytest.mark.parametrize(
    ("container", "encoding", "cause"),
    [("OGG", "OPUS", "Opus"), ("WAV", "IMA_ADPCM", "ADPCM"), ("CAF", None, "CAF")],
)
def test_unsupported_codec_is_named(
    cli: Cli, container: str, encoding: str | None, cause: str
) -> None:
    assert_rejected(cli, encode_audio(container, encoding), cause)
