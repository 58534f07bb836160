//! Attention as a direct call, forward and backward.

use pulsenn_cpu::AttentionCall;
use pulsenn_graph::op::Band;
use pulsenn_graph::sync::Mutex;

use crate::device::{Arena, Compiler};
use crate::{DType, Device, Error, Options, Precision, Result, Tensor, TensorView};

/// The largest head size. A sum of this many int8 products fits 32 bits.
const MAX_HEAD_DIM: usize = 1 << 16;

/// The settings of an [`Attention`].
#[derive(Clone, Copy, Debug)]
pub struct AttentionOptions {
    /// Hides the keys after each query's own. The last query's own key is the last key.
    pub causal: bool,
    /// Hides the keys that are this far or further from each query's own.
    pub window: Option<usize>,
    /// Multiplies each product of a query and a key. By default, `1 / sqrt(qk_head_dim)`.
    pub scale: Option<f32>,
    /// [`Precision::Int8`] multiplies in int8. Any other computes in `f32`.
    pub precision: Precision,
    /// The most threads that a call uses, the caller's included.
    pub threads: usize,
    /// Where it runs. On a GPU, [`Precision::F16`] lets the forward pass round to `f16`.
    pub device: Device,
}

impl Default for AttentionOptions {
    fn default() -> Self {
        Self {
            causal: false,
            window: None,
            scale: None,
            precision: Precision::F32,
            threads: 1,
            device: Device::Cpu,
        }
    }
}

/// The operands of attention. The first three are all `f32`, all `f16` or all `bf16`.
#[derive(Clone, Copy)]
pub struct AttentionInputs<'a> {
    /// `[batch, head_count, query_count, qk_head_dim]`.
    pub q: TensorView<'a>,
    /// `[batch, kv_head_count, key_count, qk_head_dim]`. Each run of `head_count / kv_head_count` heads shares a group's keys.
    pub k: TensorView<'a>,
    /// `[batch, kv_head_count, key_count, v_head_dim]`.
    pub v: TensorView<'a>,
    /// `[batch, head_count, query_count, key_count]`, where any of the first three may be 1. `bool`s are true for
    /// visible keys. Floats are added to the scores, and hide a key from -1e8 down.
    pub mask: Option<TensorView<'a>>,
}

/// What [`Attention::forward`] gives.
#[derive(Clone, Debug)]
pub struct Attended {
    /// `[batch, head_count, query_count, v_head_dim]`. A query that sees no key gets zeros.
    pub output: Tensor,
    /// The log-sum-exp of each query's scores, as `f32` `[batch, head_count, query_count]`.
    pub log_sum_exp: Tensor,
}

/// Scaled dot-product attention and its gradients, in memory that is linear in the length.
///
/// It keeps its threads and working memory between calls, and may be called from several threads.
///
/// ```
/// # fn main() -> Result<(), pulsenn::Error> {
/// use pulsenn::{Attention, AttentionInputs, AttentionOptions, Tensor};
///
/// let attention = Attention::new(AttentionOptions { causal: true, ..Default::default() })?;
/// let x = Tensor::new(&[1, 1, 2, 2], &[1.0f32, 0.0, 0.0, 1.0])?;
/// let inputs = AttentionInputs { q: x.view(), k: x.view(), v: x.view(), mask: None };
/// let saved = attention.forward(inputs)?;
/// let [dq, dk, dv] =
///     attention.backward(inputs, saved.output.view(), saved.log_sum_exp.view(), x.view())?;
/// # assert_eq!([dq.shape(), dk.shape(), dv.shape()], [x.shape(); 3]);
/// # Ok(()) }
/// ```
pub struct Attention {
    options: AttentionOptions,
    compiler: Compiler,
    free_arena: Mutex<Arena>,
}

fn validate_type(name: &str, tensor: TensorView<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
    match (tensor.dtype(), tensor.shape()) {
        actual if actual == (dtype, shape) => Ok(()),
        (actual_dtype, actual) => Err(Error::Input(format!(
            "{name} must be {dtype}{shape:?}, got {actual_dtype}{actual:?}"
        ))),
    }
}

fn get_dims(name: &str, tensor: TensorView<'_>) -> Result<[usize; 4]> {
    let shape = tensor.shape();
    shape.try_into().ok().filter(|_| !shape.contains(&0)).ok_or_else(|| {
        Error::Input(format!("{name} must have 4 axes, none of them empty, got {shape:?}"))
    })
}

impl Attention {
    /// Checks the options and starts the threads.
    pub fn new(options: AttentionOptions) -> Result<Self> {
        if options.threads == 0 || options.window == Some(0) {
            let name = if options.threads == 0 { "threads" } else { "window" };
            return Err(Error::Input(format!("{name} must be at least 1, got 0")));
        }
        if let Some(scale) = options.scale.filter(|scale| !scale.is_finite()) {
            return Err(Error::Input(format!("scale must be finite, got {scale}")));
        }
        let settings = Options::default().threads(options.threads).precision(options.precision);
        let compiler = Compiler::new(settings.device(options.device))?;
        Ok(Self { options, compiler, free_arena: Mutex::default() })
    }

    /// `softmax(scale * q k' + mask) v`, and what [`backward`](Self::backward) needs of it.
    pub fn forward(&self, inputs: AttentionInputs<'_>) -> Result<Attended> {
        let [output, log_sum_exp] = self.run(&self.validate_inputs(inputs)?, None)?;
        Ok(Attended { output, log_sum_exp })
    }

    /// The gradients of `q`, `k` and `v`, from what [`forward`](Self::forward) gave for the same
    /// inputs and the gradient of its output.
    pub fn backward(
        &self,
        inputs: AttentionInputs<'_>,
        output: TensorView<'_>,
        log_sum_exp: TensorView<'_>,
        gradient: TensorView<'_>,
    ) -> Result<[Tensor; 3]> {
        let (call, dtype) = (self.validate_inputs(inputs)?, inputs.q.dtype());
        let shape = [&inputs.q.shape()[..3], &inputs.v.shape()[3..]].concat();
        validate_type("output", output, dtype, &shape)?;
        validate_type("log_sum_exp", log_sum_exp, DType::F32, &shape[..3])?;
        validate_type("gradient", gradient, dtype, &shape)?;
        self.run(&call, Some([output, log_sum_exp, gradient]))
    }

    fn validate_inputs<'a>(&self, inputs: AttentionInputs<'a>) -> Result<AttentionCall<'a>> {
        let AttentionInputs { q, k, v, mask } = inputs;
        let is_float = |dtype| matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
        let reject = |message: String| Err(Error::Input(message));
        let (
            [batch, head_count, query_count, qk_head_dim],
            [_, kv_head_count, key_count, _],
            [.., v_head_dim],
        ) = (get_dims("q", q)?, get_dims("k", k)?, get_dims("v", v)?);
        if !is_float(q.dtype()) {
            return reject(format!("q must be float32, float16 or bfloat16, got {}", q.dtype()));
        }
        validate_type("k", k, q.dtype(), &[batch, kv_head_count, key_count, qk_head_dim])?;
        validate_type("v", v, q.dtype(), &[batch, kv_head_count, key_count, v_head_dim])?;
        if head_count % kv_head_count != 0 {
            return reject(format!(
                "q has {head_count} heads, which is no multiple of the {kv_head_count} of k"
            ));
        }
        if qk_head_dim.max(v_head_dim) > MAX_HEAD_DIM {
            let message = format!(
                "a head of {} is past the limit of {MAX_HEAD_DIM}",
                qk_head_dim.max(v_head_dim)
            );
            return Err(Error::Unsupported(message));
        }
        if let Some(mask) = mask {
            let (mask_shape, scores) =
                (get_dims("mask", mask)?, [batch, head_count, query_count, key_count]);
            let is_broadcastable = mask_shape[3] == key_count
                && (0..3).all(|index| [1, scores[index]].contains(&mask_shape[index]));
            if !is_broadcastable || !(is_float(mask.dtype()) || mask.dtype() == DType::Bool) {
                return reject(format!(
                    "mask must be bool, float32, float16 or bfloat16, of {scores:?} with perhaps 1 \
                     in the first three axes, got {}{mask_shape:?}",
                    mask.dtype()
                ));
            }
        }
        let AttentionOptions { causal, window, scale, .. } = self.options;
        let mask_shape = key_count as i64 - query_count as i64;
        let reach = window.map(|window| window.min(key_count + query_count) as i64 - 1);
        let band = Band {
            first: reach.map(|reach| mask_shape - reach),
            last: if causal { Some(mask_shape) } else { reach.map(|reach| mask_shape + reach) },
        };
        let scale = scale.unwrap_or((qk_head_dim as f32).sqrt().recip());
        Ok(AttentionCall { operands: [q, k, v], mask, scale, band })
    }

    fn run<const N: usize>(
        &self,
        call: &AttentionCall<'_>,
        saved: Option<[TensorView<'_>; 3]>,
    ) -> Result<[Tensor; N]> {
        let mut arena = std::mem::take(&mut *self.free_arena.lock());
        let results = self.compiler.run_attention(&mut arena, call, saved)?;
        *self.free_arena.lock() = arena;
        Ok(std::array::from_fn(|index| results[index].clone()))
    }
}
