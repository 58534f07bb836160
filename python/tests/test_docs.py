"""The snippets of the docs run, and every link between the docs resolves."""

import contextlib
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from conftest import GRAPHS, parse_model

import pulsenn

ROOT = Path(__file__).parents[2]

# The models that snippets load, and those that they assume, by a substring of the snippet.
MODEL_FILES = {
    "enhancer": "(float[1,T,3] spec) => (float[1,T,3] y) { y = Neg(spec) }",
    "gtcrn": "(float[1,257,T,2] mix) => (float[1,257,T,2] enh) { enh = Neg(mix) }",
    "model": f"""(float[1,T,3] x) => (float[1,T,400] y) <float[3,400] w = {{{"1," * 1199} 1}}> {{
        y = MatMul(x, w)
    }}""",
    "resnet50": GRAPHS["double"],
}
IMPLICIT_MODELS = {
    "speaker": """(float[1,T,3] spec, float[3] speaker) => (float[1,T,3] y) {
        y = Add(spec, speaker)
    }""",
    "h_in": """(float[3] frame, float[3] h_in, int64 sr) => (float[3] y, float[3] h_out) {
        h_out = Add(frame, h_in)
        y = Neg(h_out)
    }""",
    "input_ids": """(int64[1,T] input_ids) => (float[1,T] logits) {
        logits = Cast<to = 1>(input_ids)
    }""",
    "": GRAPHS["double"],
}


def find_snippets(language: str) -> list[str]:
    text = "".join(
        page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    )
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def snippet_globals(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> dict[str, Any]:
    """Creates the files that snippets name, and returns the variables that they use."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for name, graph in MODEL_FILES.items():
        onnx.save(parse_model(graph), f"{name}.onnx")
    frames, row = np.ones((1, 2, 3), np.float32), np.ones(3, np.float32)
    np.save("x.npy", frames)
    np.savez("sample.npz", x=frames)
    return {
        **dict.fromkeys(["spec", "x", "a", "b"], frames),
        **dict.fromkeys(["speaker", "frame", "h0"], row),
        **dict.fromkeys(["q", "k", "v", "d_output"], frames[None]),
        **dict.fromkeys(["prompt", "token"], np.array([[1]])),
        "chunks": [frames, frames[:, :0]],
        "rate": 16000,
        "samples": np.zeros(1024, np.float32),
        "pulsenn": pulsenn,
    }


@pytest.mark.parametrize("code", find_snippets("python"), ids=lambda code: code[:40])
def test_python_snippets_run(snippet_globals: dict[str, Any], code: str) -> None:
    graph = next(graph for substring, graph in IMPLICIT_MODELS.items() if substring in code)
    with contextlib.suppress(pulsenn.DeviceError):
        exec(
            code, snippet_globals | {"model": pulsenn.load(parse_model(graph).SerializeToString())}
        )


@pytest.mark.usefixtures("snippet_globals")
@pytest.mark.parametrize(
    "script",
    [code for code in find_snippets("sh") if re.search(r"^ *pulsenn ", code, re.MULTILINE)],
)
def test_commands_run(program: str, script: str) -> None:
    audio_stubs = "arecord() { head -c 8192 /dev/zero; }; aplay() { test $(wc -c) = 8192; }\n"
    # `.ci/gpu` tests the option's other value.
    script = audio_stubs + script.replace("--device gpu", "--device cpu")
    path = f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-eo", "pipefail", "-c", script], env={"PATH": path}, check=True)


def test_rust_snippets_are_among_the_rust_tests() -> None:
    tested = (ROOT / "crates/pulsenn/tests/streams/docs.rs").read_text()
    lines = "".join(find_snippets("rust")).splitlines()
    assert [line for line in lines if line not in tested and not line.startswith("//")] == []


def find_anchors(page: Path) -> set[str]:
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_resolve() -> None:
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("[bde]*/*.md"), *ROOT.glob("examples/*/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in find_anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken
