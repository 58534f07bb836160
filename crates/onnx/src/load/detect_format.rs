//! Detects the format of a file that is not an ONNX model, for the error message.

/// Describes `bytes`, which failed to parse because of `cause`.
pub(super) fn describe_format(bytes: &[u8], cause: &str) -> String {
    let trimmed = bytes.trim_ascii_start();
    let advice = "export the model to ONNX first";
    match bytes {
        [] => "it is empty".into(),
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; run `git lfs pull` to fetch the model".into()
        }
        [b'P', b'K', 3, 4, ..] => {
            format!("it is a zip archive, such as a PyTorch checkpoint; {advice}")
        }
        [0x80, 2..=5, ..] => {
            format!("it is a Python pickle, such as a PyTorch checkpoint; {advice}")
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => format!("it is a safetensors file; {advice}"),
        [b'G', b'G', b'U', b'F', ..] => format!("it is a GGUF file; {advice}"),
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => {
            format!("it is a TensorFlow Lite file; {advice}")
        }
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => {
            "it is in ONNX Runtime's own format; use the .onnx file that it was made from".into()
        }
        [0x1f, 0x8b, ..] => "it is compressed with gzip; unpack it first".into(),
        [b'R', b'I', b'F', b'F', ..] => "it is a WAV file".into(),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "it is a NumPy array".into(),
        _ if trimmed.starts_with(b"<") => {
            "it is an HTML page; download the raw file instead".into()
        }
        _ if trimmed.starts_with(b"{") => "it is JSON text".into(),
        // Writers put the IR version, field 1, first.
        [0x08, ..] => format!("it starts like one, but is cut off or damaged ({cause})"),
        _ => format!("its format is unknown ({cause})"),
    }
}
