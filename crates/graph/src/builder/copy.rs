//! Inlining and rebuilding of graphs, on which every pass is based.

use crate::{Bindings, Builder, Def, Graph, Node, Result, Value, ensure};

impl Builder {
    /// Copies `graph`'s nodes and guards, with `inputs` in place of its inputs, and returns its
    /// outputs.
    pub fn inline(&mut self, graph: &Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        self.inline_with(graph, inputs, &Bindings::new(), |_, _, _| Ok(None))
    }

    /// Like [`inline`](Self::inline), but binds symbols and lets `replace` build any node instead.
    ///
    /// `replace` receives the old node and a map from old values to new ones, which is filled up to
    /// that node. It returns the node's new results, or `None` to have it copied.
    pub fn inline_with(
        &mut self,
        graph: &Graph,
        inputs: &[Value],
        bindings: &Bindings,
        mut replace: impl FnMut(&mut Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>>,
    ) -> Result<Vec<Value>> {
        let (expected, actual) = (graph.inputs().len(), inputs.len());
        ensure!(expected == actual, "expected {expected} inputs, got {actual}");
        for guard in graph.guards() {
            self.add_guard(guard.bind(bindings))?;
        }
        let mut value_map: Vec<Value> = graph
            .values()
            .map(|value| match graph.def(value) {
                Def::Input(index) => inputs[*index],
                Def::Constant(tensor) => self.constant(tensor.clone()),
                Def::Node(..) => Value(u32::MAX),
            })
            .collect();
        let outer_origin = self.origin.clone();
        for node in graph.nodes() {
            self.origin = node.origin.clone();
            let results = match replace(self, node, &value_map)
                .map_err(|error| error.with_origin(&node.origin))?
            {
                Some(results) => results,
                None => {
                    let operands: Vec<_> =
                        node.inputs.iter().map(|value| value_map[value.index()]).collect();
                    self.add_many(node.op.bind(bindings)?, &operands)?
                }
            };
            node.outputs
                .iter()
                .zip(results)
                .for_each(|(old, result)| value_map[old.index()] = result);
        }
        self.origin = outer_origin;
        Ok(graph.outputs().iter().map(|port| value_map[port.value.index()]).collect())
    }
}

impl Graph {
    /// A copy in which `replace` may replace any node, as in [`Builder::inline_with`].
    pub fn rebuild(
        &self,
        bindings: &Bindings,
        replace: impl FnMut(&mut Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>>,
    ) -> Result<Graph> {
        let mut builder = Builder::new();
        let input =
            |port: &crate::Port| builder.input(&port.name, self.ty(port.value).bind(bindings));
        let inputs: Vec<_> = self.inputs().iter().map(input).collect();
        let outputs = builder.inline_with(self, &inputs, bindings, replace)?;
        self.outputs()
            .iter()
            .zip(outputs)
            .for_each(|(port, value)| builder.output(&port.name, value));
        self.check_weights()?;
        Ok(builder.finish())
    }

    /// A copy with `bindings` substituted for symbols.
    ///
    /// # Errors
    /// If `bindings` violates a guard.
    pub fn bind(&self, bindings: &Bindings) -> Result<Graph> {
        self.rebuild(bindings, |_, _, _| Ok(None))
    }
}
