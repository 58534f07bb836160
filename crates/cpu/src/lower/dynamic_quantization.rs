//! Products that quantise their own left operand, so that its bytes are never stored.

use pulsenn_graph::passes::DynamicQuantization;
use pulsenn_graph::{Graph, Node, Op, Value};

use super::constant_rhs::{ConstantRhs, Spacing};
use super::{Lowering, buffers_of};

fn quantized(graph: &Graph, node: &Node) -> Option<DynamicQuantization> {
    (node.op == Op::MatMul).then(|| DynamicQuantization::find(graph, node.inputs[0]))?
}

/// What lowering a node may read besides its operands.
pub(super) fn sources(graph: &Graph, node: &Node) -> impl Iterator<Item = Value> + use<> {
    quantized(graph, node)
        .into_iter()
        .flat_map(|DynamicQuantization { x, scale, zero_point: zero }| [x, scale, zero])
}

impl Lowering<'_> {
    /// Declines unless the weights are one matrix that multiplies as integers.
    pub(super) fn lower_dynamic_quantized_gemm(&mut self, node: &Node) -> Option<()> {
        let DynamicQuantization { x, scale, zero_point: zero } = quantized(self.graph, node)?;
        let (right, shape) = (self.view(node.inputs[1]), self.shape(node.outputs[0]));
        let &[k, n] = right.shape.last_chunk().filter(|[k, n]| k * n == right.count())?;
        let views = [scale, zero].map(|value| self.view(value));
        let [scale, zero] = views.each_ref().map(|view| {
            view.whole().filter(|_| self.is_in_arena(view)).map(|piece| piece.address(0))
        });
        let (numbers, matrix) = ([scale?, zero?], right.reshape(&[1, k, 1, n])?);
        let (weight, piece) = self.weights_of(&matrix)?;
        let filters =
            ConstantRhs::new(weight, Some(Spacing::Given { numbers, _packing: None }), piece);
        let terms: Vec<_> = (0..k).map(|channel| (channel, 0)).collect();
        let packing = filters.packing(self.compiler, &terms, 0..n);
        packing.has_integers().then_some(())?;

        let (left, spacing) = (self.view(x), Spacing::Given { numbers, _packing: Some(packing) });
        let (result, step) = self.multiply(left, right, &shape, Some(spacing));
        self.step(step).buffers.extend(buffers_of(&views));
        self.set_fusable(node.outputs[0], result, step);
        Some(())
    }
}
