//! Answers a question with SmolLM2, one token at a time.

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use hf_hub::HFClientSync;
use pulsenn::{Model, Stream, TensorView};
use tokenizers::{DecodeOptions, EncodeOptions, Result};

/// The maximum number of tokens in an answer.
const MAX_ANSWER_TOKENS: usize = 256;

fn main() -> ExitCode {
    let [_, model, question] = &std::env::args().collect::<Vec<_>>()[..] else {
        eprintln!("usage: generate MODEL.onnx QUESTION");
        return ExitCode::from(2);
    };
    print_answer(model, question).map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn print_answer(model: &str, question: &str) -> Result<()> {
    let model = Model::load(model)?;
    let hub = HFClientSync::new()?.model("HuggingFaceTB", "SmolLM2-135M-Instruct");
    let tokenizer = tokenizers::from_file(hub.download_file().filename("tokenizer.json").send()?)?;
    let end_token =
        tokenizer.token_to_id("<|im_end|>").ok_or("the tokenizer has no end of turn")?;
    let chat = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
    let prompt = tokenizer.encode(chat, &EncodeOptions::default()).wait()?[0].ids().to_vec();

    // The stream derives the KV cache, or finds the export's past and present ports.
    let mut stream = model.stream().capacity(prompt.len() + MAX_ANSWER_TOKENS).build()?;
    let mut token = predict_next_token(&mut stream, &prompt)?;
    let mut text = tokenizer.decode_stream(Vec::new(), DecodeOptions::default());
    let (start, mut count) = (Instant::now(), 0);
    while token != end_token && count < MAX_ANSWER_TOKENS {
        print!("{}", text.step(&[token])?.unwrap_or_default());
        std::io::stdout().flush()?;
        token = predict_next_token(&mut stream, &[token])?;
        count += 1;
    }
    println!();
    eprintln!("{count} tokens in {:.1?}", start.elapsed());
    Ok(())
}

/// Pushes tokens, and returns the one that is most likely to follow.
fn predict_next_token(stream: &mut Stream, tokens: &[u32]) -> Result<u32> {
    let ids: Vec<i64> = tokens.iter().map(|&token| token.into()).collect();
    let ready = stream.push(&[TensorView::new(&[1, ids.len()], &ids)?])?;
    let logits = ready.get(0).and_then(|logits| logits.as_slice::<f32>());
    let logits = logits.ok_or("the model's first output must be float32 logits")?;
    let last_logits = &logits[logits.len() - logits.len() / ids.len()..];
    let best = (0..).zip(last_logits).max_by(|a, b| a.1.total_cmp(b.1));
    Ok(best.ok_or("the model returned no logits")?.0)
}
