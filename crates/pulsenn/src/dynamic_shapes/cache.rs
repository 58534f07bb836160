//! The stages and plans that recent staged runs have used.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use pulsenn_graph::{Dim, Graph};
use pulsenn_onnx::{QueryResult, Stage};

use crate::offline::{MIN_CACHED_PLANS, OfflinePlan};

/// A simplified stage.
pub(super) struct CachedStage {
    pub id: usize,
    pub stage: Stage,
    /// The symbols that its graph depends on.
    pub symbols: Vec<Dim>,
}

/// A stage's id, and the sizes of its symbols.
pub(super) type PlanKey = (usize, Vec<Dim>);

/// The stage that follows another for one query result.
struct Successor {
    query_result: QueryResult,
    /// `None` if the import fails for that result.
    stage: Option<Arc<CachedStage>>,
    last_epoch: usize,
}

struct CachedPlan {
    plan: Arc<OfflinePlan>,
    last_epoch: usize,
}

/// A tree of stages, each found by its parent and the query result between them. Entries expire by
/// runs and not by count, since one run may have any number of stages.
#[derive(Default)]
pub(super) struct StageCache {
    /// By the id of the parent, which is `None` for a first stage.
    successors: HashMap<Option<usize>, Vec<Successor>>,
    plans: HashMap<PlanKey, CachedPlan>,
    imported_count: usize,
    /// The count of runs that have added an entry.
    epoch: usize,
}

impl StageCache {
    /// The successor of `parent_id` for `query_result`. It is `Some(None)` if that import has failed.
    pub fn find_successor(
        &mut self,
        parent_id: Option<usize>,
        query_result: &QueryResult,
    ) -> Option<Option<Arc<CachedStage>>> {
        let successors = self.successors.get_mut(&parent_id)?;
        let successor = successors.iter_mut().find(|entry| entry.query_result == *query_result)?;
        successor.last_epoch = self.epoch;
        Some(successor.stage.clone())
    }

    pub fn add_stage(
        &mut self,
        parent_id: Option<usize>,
        query_result: &QueryResult,
        stage: Stage,
    ) -> Arc<CachedStage> {
        let mut symbols = BTreeSet::new();
        collect_symbols(&stage.graph, &mut symbols);
        let symbols = symbols.iter().map(|name| Dim::symbol(name)).collect();
        self.imported_count += 1;
        let stage = Arc::new(CachedStage { id: self.imported_count, stage, symbols });
        self.set_successor(parent_id, query_result, Some(stage.clone()));
        stage
    }

    pub fn set_successor(
        &mut self,
        parent_id: Option<usize>,
        query_result: &QueryResult,
        stage: Option<Arc<CachedStage>>,
    ) {
        let successors = self.successors.entry(parent_id).or_default();
        successors.retain(|entry| entry.query_result != *query_result);
        successors.push(Successor {
            query_result: query_result.clone(),
            stage,
            last_epoch: self.epoch,
        });
    }

    pub fn find_plan(&mut self, key: &PlanKey) -> Option<Arc<OfflinePlan>> {
        let entry = self.plans.get_mut(key)?;
        entry.last_epoch = self.epoch;
        Some(entry.plan.clone())
    }

    pub fn add_plan(&mut self, key: PlanKey, plan: Arc<OfflinePlan>) {
        self.plans.insert(key, CachedPlan { plan, last_epoch: self.epoch });
    }

    /// Ends a run that has added an entry, and evicts those that no recent run has used.
    pub fn advance_epoch(&mut self) {
        self.epoch += 1;
        let oldest_epoch = self.epoch.saturating_sub(MIN_CACHED_PLANS);
        self.plans.retain(|_, entry| entry.last_epoch >= oldest_epoch);
        self.successors.retain(|_, successors| {
            successors.retain(|entry| entry.last_epoch >= oldest_epoch);
            !successors.is_empty()
        });
    }

    /// The count of stages that have ever been imported, and that of cached plans.
    #[cfg(test)]
    pub fn get_counts(&self) -> (usize, usize) {
        (self.imported_count, self.plans.len())
    }
}

fn collect_symbols(graph: &Graph, symbols: &mut BTreeSet<Arc<str>>) {
    let guard_dims = graph.guards().iter().map(|guard| &guard.dim);
    let sizes = graph.values().flat_map(|value| graph.shape(value));
    symbols.extend(guard_dims.chain(sizes).flat_map(Dim::symbols));
    for node in graph.nodes() {
        symbols.extend(node.op.clone().dims_mut().iter().flat_map(|dim| dim.symbols()));
        node.op.bodies().for_each(|body| collect_symbols(body, symbols));
    }
}
