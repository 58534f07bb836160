"""The CLI on audio that libsndfile writes and reads."""

import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import soundfile
from conftest import Cli, parse_model
from numpy.testing import assert_allclose
from numpy.typing import NDArray


def generate_tones(rate: int, frames: int) -> NDArray[Any]:
    """Two channels, as [frames, 2]."""
    phase = 2 * np.pi * np.outer(np.arange(frames) / rate, [100, 170])
    return np.asarray(0.5 * np.sin(phase), np.float32)


SAMPLES = generate_tones(16000, 9001)


@pytest.mark.parametrize("command", ["run", "stream"])
@pytest.mark.parametrize(
    ("container", "encoding"),
    [
        *(("WAV", encoding) for encoding in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32")),
        *(("WAV", encoding) for encoding in ("FLOAT", "DOUBLE")),
        *(("WAVEX", encoding) for encoding in ("PCM_24", "FLOAT")),
        ("FLAC", "PCM_16"),
        ("OGG", "VORBIS"),
        ("MP3", "MPEG_LAYER_III"),
    ],
)
def test_every_format_matches_libsndfile(
    cli: Cli, command: str, container: str, encoding: str
) -> None:
    soundfile.write("audio", SAMPLES, 16000, encoding, format=container)
    cli.run_json(f"{command} stereo -i audio -o out.wav")
    actual, rate = soundfile.read("out.wav", dtype="float32")
    expected, _ = soundfile.read("audio", dtype="float32")
    # Two decoders of a lossy format agree to within a step of 16 bits.
    is_lossy = container in ("OGG", "MP3")
    assert rate == 16000
    assert_allclose(-actual, expected, rtol=0, atol=2**-15 if is_lossy else 0)


def test_rate_and_channels_are_converted_only_on_request(cli: Cli) -> None:
    soundfile.write("in.wav", generate_tones(48000, 24000), 48000, "FLOAT")
    line = "stream mono -i in.wav -o out.wav --rate 16000"
    cli.assert_fails(line, 2, "48000", "16000", "--resample")
    cli.assert_fails(f"{line} --resample", 2, "is 2", "takes 1", "--remix")
    cli.run_json(f"{line} --resample --remix")
    actual, rate = soundfile.read("out.wav")
    assert (rate, len(actual)) == (16000, 8000)
    # The filter's delay is removed to the nearest sample, over which the signal moves by 0.027.
    assert_allclose(actual[500:-500], SAMPLES[500:7500].mean(axis=1), rtol=0, atol=0.027)


def test_s16_output_rounds_and_saturates(cli: Cli) -> None:
    line = "run mono -i [2,-2,0.5,0.00002] --sample-format s16 --rate 8000"
    expected = [32767, -32768, 16384, 1]
    cli.run_json(f"{line} -o out.wav")
    assert list(soundfile.read("out.wav", dtype="int16")[0]) == expected
    assert list(np.frombuffer(cli.run(f"{line} -o -").stdout, np.int16)) == expected


def test_raw_output_is_written_before_the_input_ends(cli: Cli) -> None:
    line = cli.build_argv("stream stereo -i - -o - --chunk 8")
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        for chunk in np.split(SAMPLES[:24], 3):
            child.stdin.write(chunk.tobytes())
            child.stdin.flush()
            assert child.stdout.read(chunk.nbytes) == (-chunk).tobytes()
        child.stdin.close()
        assert child.wait() == 0


def test_stateful_model_takes_blocks_of_samples(cli: Cli) -> None:
    soundfile.write("in.wav", np.arange(1, 6) / 8, 8000, "FLOAT")
    cli.run_json("stream total -i in.wav -o out.wav")
    assert list(-8 * soundfile.read("out.wav")[0]) == [1, 2, 3, 4, 6, 2, 3, 4]
    cli.run_json("stream total -i in.wav -o y.npy --chunk 3")
    assert (-8 * np.load("y.npy")).tolist() == [[[0, 1, 2, 3]], [[3, 5, 7, 3]]]


def test_invalid_audio_is_reported(cli: Cli) -> None:
    soundfile.write("in.wav", SAMPLES, 16000)
    Path("cut.wav").write_bytes(Path("in.wav").read_bytes()[:9000])
    Path("text.wav").write_text("<html></html>")
    cli.assert_fails("stream stereo -i cut.wav -o out.wav", 1, "cut.wav", "cut off")
    cli.assert_fails("run stereo -i text.wav -o out.wav", 1, "text.wav", "not an")
    cli.assert_fails("run lookup -i in.wav -o out.wav", 2, "not a waveform")
    result = cli.run("stream stereo -i - -o -", bytes(13))
    assert result.returncode == 1 and b"5 bytes into a frame of 8" in result.stderr


def test_spectrum_model_takes_a_waveform_through_an_stft(cli: Cli) -> None:
    graph = "(float[1,T,33,2] x) => (float[1,T,33,2] y) { y = Neg(x) }"
    Path("spectrum.onnx").write_bytes(parse_model(graph).SerializeToString())
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 1000).astype(np.float32)
    soundfile.write("in.wav", samples, 8000, subtype="FLOAT")
    cli.run_json("stream spectrum.onnx -i in.wav -o out.wav --stft 64,16 --window sqrt-hann")
    assert np.allclose(soundfile.read("out.wav")[0], -samples, atol=1e-5)
    cli.assert_fails("stream spectrum.onnx -i in.wav --stft 64,64", 2, "gaps")
