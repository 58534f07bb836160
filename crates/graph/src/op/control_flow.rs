//! Control-flow operators and their subgraphs.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::{Dim, Graph};

/// The subgraph of an operator. It captures no outer values, but shares the outer symbols.
#[derive(Clone)]
pub struct Body(Arc<Graph>);

impl Body {
    /// Wraps a graph.
    pub fn new(graph: Graph) -> Self {
        Self(Arc::new(graph))
    }
}

impl Deref for Body {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.0
    }
}

/// Bodies are equal only if one is a clone of the other.
impl PartialEq for Body {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} nodes", self.nodes().len())
    }
}

/// A loop of `steps` iterations.
///
/// The operands are the initial states, the scan inputs `[steps, ..]`, and then loop-invariant
/// values. The body takes the same list, with one slice of each scan input, and returns the next
/// states and then output slices. The node returns the final states and the output slices stacked
/// as `[steps, ..]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Scan {
    /// One iteration.
    pub body: Body,
    /// The number of iterations.
    pub steps: Dim,
    /// The number of states.
    pub state_count: usize,
    /// The number of scan inputs.
    pub scan_input_count: usize,
}
