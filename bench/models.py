"""The models that are measured, how each streams, and where its authors publish it."""

import io
import tarfile
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

GITHUB = "https://raw.githubusercontent.com"
HUB = "https://huggingface.co"


@dataclass(frozen=True)
class Model:
    """With `axes` it takes whole sequences. With `state` it is a stateful model.

    With neither, a whole run is timed.
    """

    name: str
    title: str
    url: str | None = None
    member: str | None = None
    """The model's path inside the download, if that is a tar archive."""
    axes: Mapping[str, int] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, int | tuple[float, ...]] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For inputs whose symbolic dims are not all 1."""
    tolerance: float = 1e-4

    @property
    def streams(self) -> bool:
        return bool(self.axes or self.state)


def _describe_minilm(
    name: str, title: str, file: str, tokens: int, tolerance: float = 1e-4
) -> Model:
    url = f"{HUB}/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/{file}.onnx"
    constants = {"input_ids": 2000, "attention_mask": 1, "token_type_ids": 0}
    shapes = dict.fromkeys(constants, (1, tokens))
    title = f"MiniLM-L6{title}, {tokens} tokens"
    return Model(name, title, url, constants=constants, shapes=shapes, tolerance=tolerance)


def _describe_deepfilternet(part: str, title: str, axes: Mapping[str, int]) -> Model:
    url = f"{GITHUB}/Rikorose/DeepFilterNet/v0.5.6/models/DeepFilterNet3_onnx.tar.gz"
    return Model(f"dfn3_{part}", f"DeepFilterNet3 {title}", url, f"tmp/export/{part}.onnx", axes)


MODELS = [
    Model(
        "gtcrn",
        "GTCRN",
        f"{GITHUB}/Xiaobin-Rong/gtcrn/3862c44/stream/onnx_models/gtcrn_simple.onnx",
        state={f"{kind}_cache": f"{kind}_cache_out" for kind in ("conv", "tra", "inter")},
    ),
    Model(
        "fastenhancer",
        "FastEnhancer-B",
        f"{GITHUB}/aask1357/fastenhancer/2ef9bb3/onnx/fastenhancer_b.spec.onnx",
        state={f"cache_in_{layer}": f"cache_out_{layer}" for layer in range(3)},
    ),
    Model(
        "dtln",
        "DTLN, first stage",
        f"{GITHUB}/breizhn/DTLN/1de1f15/pretrained_model/model_1.onnx",
        state={"input_3": "tf_op_layer_stack_2"},
    ),
    Model(
        "silero",
        "Silero VAD",
        f"{GITHUB}/snakers4/silero-vad/747346b/src/silero_vad/data/silero_vad.onnx",
        state={"state": "stateN"},
        constants={"sr": 16000},
        shapes={"input": (1, 576)},
    ),
    _describe_deepfilternet("enc", "encoder", {"feat_erb": 2, "feat_spec": 2}),
    _describe_deepfilternet(
        "erb_dec", "ERB decoder", {"emb": 1, "e3": 2, "e2": 2, "e1": 2, "e0": 2}
    ),
    _describe_deepfilternet("df_dec", "DF decoder", {"emb": 1, "c0": 2}),
    Model("nsnet2", "NSNet2", axes={"input": 1}),
    _describe_minilm("minilm", "", "model", 16),
    _describe_minilm("minilm", "", "model", 128),
    # A difference in the last bit can change how the model quantizes an activation to int8.
    _describe_minilm("minilm_int8", " in int8", "model_quantized", 128, tolerance=0.2),
    Model(
        "piper",
        "Piper, 80 phonemes",
        f"{HUB}/rhasspy/piper-voices/resolve/main/en/en_US/ljspeech/medium/"
        "en_US-ljspeech-medium.onnx",
        constants={"input": 20, "input_lengths": 80, "scales": (0, 1, 0)},
        shapes={"input": (1, 80)},
        tolerance=2e-3,
    ),
    Model("resnet50", "ResNet-50, 224 x 224", shapes={"x": (1, 3, 224, 224)}),
    Model(
        "ppocr_det", "PP-OCRv6 detector, 640 x 640", shapes={"x": (1, 3, 640, 640)}, tolerance=1e-3
    ),
]


def locate_model(model: Model, directories: list[Path], download: bool) -> Path | None:
    """Returns the first `NAME.onnx` in `directories`. A download goes into the first one."""
    paths = [directory / f"{model.name}.onnx" for directory in directories]
    if existing := next((path for path in paths if path.is_file()), None):
        return existing
    if not download or model.url is None:
        return None
    with urllib.request.urlopen(model.url, timeout=60) as response:
        data = response.read()
    if model.member is not None:
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            member = archive.extractfile(model.member)
            if member is None:
                raise OSError(f"{model.member} is not a file in {model.url}")
            data = member.read()
    directories[0].mkdir(parents=True, exist_ok=True)
    partial = paths[0].with_suffix(".partial")
    partial.write_bytes(data)
    return partial.replace(paths[0])
