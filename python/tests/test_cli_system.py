"""The CLI and the operating system: directories, signals, file modes, shells and trace viewers."""

import io
import json
import os
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from conftest import Cli, parse_model

PIPE = subprocess.PIPE


def list_files(directory: str = ".") -> list[str]:
    return sorted(os.listdir(directory))


def save_matmul_model(path: str) -> None:
    model = parse_model("(float[1,256] x) => (float[1,256] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(256, dtype=np.float32), "w"))
    onnx.save(model, path)


@pytest.mark.parametrize("command", ["run", "stream"])
def test_directory_reports_every_file_and_continues_after_failures(cli: Cli, command: str) -> None:
    Path("in/nested").mkdir(parents=True)
    samples = np.linspace(-0.5, 0.5, 300)
    soundfile.write("in/a b.wav", samples, 8000)
    soundfile.write("in/c.flac", samples[:200], 16000)
    soundfile.write("in/d", samples[:100], 16000, format="AIFF")
    Path("in/notes.txt").write_text("not audio")
    report = cli.run_json(f"{command} mono -i in -o out")
    assert len(report["files"]) == 3 and report["skipped"] == ["in/nested", "in/notes.txt"]
    for name, length, expected_rate in [("a b", 300, 8000), ("c", 200, 16000), ("d", 100, 16000)]:
        actual, actual_rate = soundfile.read(f"out/{name}.wav")
        assert actual_rate == expected_rate and np.allclose(actual, samples[:length], atol=1e-4)

    Path("in/broken.wav").write_text("RIFF")
    soundfile.write("in/codec.opus", samples, 16000, "OPUS", format="OGG")
    result = cli.run(f"{command} mono -i in -o again")
    assert result.returncode == 1 and b"notes.txt" in result.stdout
    assert all(text in result.stderr for text in (b"2 of 5", b"broken.wav", b"codec.opus"))
    assert list_files("again") == ["a b.wav", "c.wav", "d.wav"]
    assert b"overwrite" in cli.run(f"{command} mono -i in -o in").stderr
    assert b"one directory" in cli.run(f"{command} mono -i in -o out.wav").stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("producer", ["idle", "exits", "wav", "fifo"])
def test_signal_keeps_a_live_recording(cli: Cli, signal_number: int, producer: str) -> None:
    data = np.ones(6, np.float32).tobytes()
    if producer in ("wav", "fifo"):
        # The header declares more samples than arrive.
        file = io.BytesIO()
        soundfile.write(file, np.ones(100), 8000, "FLOAT", format="WAV")
        data = file.getvalue()[: -94 * 4]
    source = "/dev/stdin" if producer == "fifo" else "-"
    line = f"stream scale --constant gain=2 -i {source} -o y=live.npy -o negated=- --chunk 4"
    with subprocess.Popen(cli.build_argv(line), 0, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdin and process.stdout
        process.stdin.write(data + b"\0")
        assert len(process.stdout.read(16)) == 16
        process.send_signal(signal_number)
        if producer == "exits":
            process.stdin.close()
            process.stdout.close()
        assert process.wait(60) == 128 + signal_number
    assert list_files() == ["live.npy"] and np.load("live.npy").tolist() == [[2] * 6]


def test_signal_cuts_file_inputs_to_the_length_of_the_recording(cli: Cli) -> None:
    np.save("b.npy", np.arange(100, dtype=np.float32)[None])
    argv = cli.build_argv("stream add -i a=- -i b=b.npy -o y.npy -o - --chunk 4")
    with subprocess.Popen(argv, 0, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdin and process.stdout
        process.stdin.write(np.ones(6, np.float32).tobytes())
        assert len(process.stdout.read(16)) == 16
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert np.load("y.npy").tolist() == [[1, 2, 3, 4, 5, 6]]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_leaves_no_partial_output_of_a_file_input(cli: Cli, signal_number: int) -> None:
    np.save("x.npy", np.ones((1, 1 << 20), np.float32))
    argv = cli.build_argv("stream mono -i x.npy -o y.npy -o - --chunk 1024")
    with subprocess.Popen(argv, 0, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout and process.stdout.read(1)
        process.send_signal(signal_number)
        is_fatal = signal_number == signal.SIGKILL
        assert process.wait(60) == (-signal_number if is_fatal else 128 + signal_number)
    assert list_files() == ["x.npy"]


@pytest.mark.parametrize(
    "line",
    [
        "run model.onnx -i x.npy -o output.npz",
        "compress model.onnx -o output.onnx --weights f16",
        "bench model.onnx --seconds 0.01 --trace output.json",
    ],
)
def test_outputs_keep_their_mode_and_leave_no_temporary_file(cli: Cli, line: str) -> None:
    save_matmul_model("model.onnx")
    np.save("x.npy", np.ones((1, 256), np.float32))
    output = Path(next(word for word in line.split() if word.startswith("output.")))
    # The limit raises SIGXFSZ at the first write.
    limited = ["bash", "-c", 'ulimit -c 0 -f 0; exec "$@"', "bash", *cli.build_argv(line)]
    assert subprocess.run(limited, capture_output=True).returncode == -signal.SIGXFSZ
    assert list_files() == ["model.onnx", "x.npy"]

    cli.run_json(line)
    assert output.stat().st_mode == Path("x.npy").stat().st_mode
    output.chmod(0o600)
    cli.run_json(line)
    assert stat.S_IMODE(output.stat().st_mode) == 0o600


def test_bench_counts_every_call_and_writes_a_trace(cli: Cli) -> None:
    report = cli.run_json("bench smooth --seconds 0.02 --trace trace.json")
    assert sum(bucket["calls"] for bucket in report["histogram"]) == report["calls"]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert any(event["args"]["node"] == "filter" and event["ph"] == "X" for event in events)
    cli.assert_fails(f"bench smooth --trace '{cli.models['smooth']}'", 2, "overwrite")


def test_completions_name_the_options(program: str) -> None:
    script = subprocess.check_output([program, "completions", "bash"], text=True)
    assert "--chunk" in script
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
