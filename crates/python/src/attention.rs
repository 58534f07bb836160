//! The standalone attention operator.

use numpy::PyUntypedArray;
use pulsenn::{AttentionInputs, AttentionOptions, DType};
use pyo3::prelude::*;

use crate::array::{ContiguousArray, into_numpy};
use crate::error::{InputError, to_py_err};
use crate::model::extract_count;

type Array<'py> = Bound<'py, PyUntypedArray>;
type Argument<'a, 'py> = &'a Bound<'py, PyAny>;

/// Scaled dot-product attention and its gradients, in memory that is linear in the length.
///
/// `causal` masks the keys after each query's position, with the last query aligned to the last key.
/// `window` masks the keys at that distance or more. `scale` defaults to `1 / sqrt(qk_head_dim)`.
/// With `precision="int8"`, the matrix multiplications use int8.
#[pyclass(module = "pulsenn", frozen)]
pub struct Attention(pulsenn::Attention);

struct Operands<'py> {
    q: ContiguousArray<'py>,
    k: ContiguousArray<'py>,
    v: ContiguousArray<'py>,
    mask: Option<ContiguousArray<'py>>,
}

impl<'py> Operands<'py> {
    fn new([q, k, v]: [Argument<'_, 'py>; 3], mask: Option<Argument<'_, 'py>>) -> PyResult<Self> {
        let to_array = |name, value| ContiguousArray::new(name, value, DType::F32);
        let mask = mask.map(|mask| to_array("mask", mask)).transpose()?;
        Ok(Self { q: to_array("q", q)?, k: to_array("k", k)?, v: to_array("v", v)?, mask })
    }

    fn view(&self) -> PyResult<AttentionInputs<'_>> {
        let Self { q, k, v, mask } = self;
        let mask = mask.as_ref().map(ContiguousArray::view).transpose()?;
        Ok(AttentionInputs { q: q.view()?, k: k.view()?, v: v.view()?, mask })
    }
}

#[pymethods]
impl Attention {
    #[new]
    #[pyo3(
        signature = (*, causal = false, window = None, scale = None, precision = "f32", threads = None, device = "cpu"),
        text_signature = "(*, causal=False, window=None, scale=None, precision='f32', threads=1, device='cpu')"
    )]
    fn new(
        causal: bool,
        window: Option<Argument<'_, '_>>,
        scale: Option<f32>,
        precision: &str,
        threads: Option<Argument<'_, '_>>,
        device: &str,
    ) -> PyResult<Self> {
        let options = AttentionOptions {
            causal,
            window: window.map(|window| extract_count("window", window)).transpose()?,
            scale,
            precision: precision
                .parse()
                .map_err(|error| InputError::new_err(format!("{error}")))?,
            threads: threads.map_or(Ok(1), |threads| extract_count("threads", threads))?,
            device: device.parse().map_err(to_py_err)?,
        };
        pulsenn::Attention::new(options).map(Self).map_err(to_py_err)
    }

    /// Returns the output and each query's log-sum-exp. `q` is `[batch, heads, queries, qk_head_dim]`,
    /// `k` is `[batch, kv_heads, keys, qk_head_dim]` and `v` is `[batch, kv_heads, keys, v_head_dim]`.
    #[pyo3(signature = (q, k, v, *, mask = None))]
    fn forward<'py>(
        &self,
        q: Argument<'_, 'py>,
        k: Argument<'_, 'py>,
        v: Argument<'_, 'py>,
        mask: Option<Argument<'_, 'py>>,
    ) -> PyResult<(Array<'py>, Array<'py>)> {
        let (py, operands) = (q.py(), Operands::new([q, k, v], mask)?);
        let inputs = operands.view()?;
        let result = py.detach(|| self.0.forward(inputs)).map_err(to_py_err)?;
        Ok((into_numpy(py, result.output)?, into_numpy(py, result.log_sum_exp)?))
    }

    /// Returns the gradients of `q`, `k` and `v`, from the results of `forward` and the `gradient`
    /// of its output.
    #[pyo3(signature = (q, k, v, output, log_sum_exp, gradient, *, mask = None))]
    #[expect(clippy::too_many_arguments, reason = "they are the Python signature")]
    fn backward<'py>(
        &self,
        q: Argument<'_, 'py>,
        k: Argument<'_, 'py>,
        v: Argument<'_, 'py>,
        output: Argument<'_, 'py>,
        log_sum_exp: Argument<'_, 'py>,
        gradient: Argument<'_, 'py>,
        mask: Option<Argument<'_, 'py>>,
    ) -> PyResult<(Array<'py>, Array<'py>, Array<'py>)> {
        let (py, operands) = (q.py(), Operands::new([q, k, v], mask)?);
        let to_array = |name, value| ContiguousArray::new(name, value, DType::F32);
        let saved = [
            to_array("output", output)?,
            to_array("log_sum_exp", log_sum_exp)?,
            to_array("gradient", gradient)?,
        ];
        let (inputs, output, log_sum_exp, gradient) =
            (operands.view()?, saved[0].view()?, saved[1].view()?, saved[2].view()?);
        let gradients = py.detach(|| self.0.backward(inputs, output, log_sum_exp, gradient));
        let [dq, dk, dv] = gradients.map_err(to_py_err)?.map(|tensor| into_numpy(py, tensor));
        Ok((dq?, dk?, dv?))
    }
}
