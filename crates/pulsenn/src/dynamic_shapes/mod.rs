//! Runs of models whose shapes depend on data, that have random operators, or that have sequences
//! or optionals as ports.
//!
//! Such a model is a chain of stages, each planned once the one before it has computed its sizes. Sizes
//! are symbols to the importer, so it runs again only for a query result of a new kind. Where a stage
//! cannot be built with symbols, or its sizes break a guard, the run backtracks to the last result
//! that had symbols and uses the exact sizes.

mod cache;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use pulsenn_graph::sync::{Mutex, MutexGuard};
use pulsenn_graph::{Bindings, Builder, Dim, Graph, Type, Value, passes};
use pulsenn_onnx::{Input, Nested, QueryResult, ShapeQuery, Stage, StageEnd};

use self::cache::{CachedStage, StageCache};
use crate::nested::apply_nesting;
use crate::offline::OfflinePlan;
use crate::specialize::{InputDims, get_type};
use crate::{Error, Model, Result, StepTime, Tensor, TensorView};

/// The numbers that become symbols. The others have meanings of their own in shapes and slices:
/// an empty or copied axis, a count from the end, or no bound at all.
const SYMBOLIC_RANGE: Range<i64> = 1..1 << 29;
/// After this many backtracks, a run restarts with exact sizes throughout.
const MAX_BACKTRACK_COUNT: usize = 8;

#[derive(Default)]
pub(crate) struct StagedState {
    cache: Mutex<StageCache>,
    call_count: AtomicUsize,
    /// Whether every run generates the random numbers that a single-graph import holds.
    pub is_deterministic: bool,
}

/// The outputs of a staged run.
pub(crate) struct StagedResult {
    pub tensors: Vec<Tensor>,
    /// How the tensors make up the outputs.
    pub nesting: Vec<Nested<()>>,
    pub steps: Vec<StepTime>,
}

/// Runs a model whose ports are tensors. With `repeat_count`, it also times each step.
pub(crate) fn run(
    model: &Model,
    inputs: &[TensorView<'_>],
    repeat_count: Option<u32>,
) -> Result<StagedResult> {
    let (dims, nesting) =
        (InputDims::bind(&model.0, inputs)?, vec![Nested::Tensor(()); inputs.len()]);
    let run = StagedRun::new(model, inputs, &nesting, dims.get_bindings().cloned(), repeat_count);
    let result = run.finish().map_err(|error| dims.explain_error(error))?;
    model.0.source.ensure_tensor_outputs(&result.nesting)?;
    Ok(result)
}

/// A graph that takes these inputs, and holds the results of a run on them as constants.
pub(crate) fn run_to_constant_graph(model: &Model, inputs: &[TensorView<'_>]) -> Result<Graph> {
    let mut builder = Builder::new();
    for input in inputs {
        builder.input("", get_type(input));
    }
    for tensor in run(model, inputs, None)?.tensors {
        let value = builder.constant(tensor);
        builder.output("", value);
    }
    Ok(builder.finish())
}

/// Runs a model whose inputs are `tensors` in this `nesting`.
pub(crate) fn run_nested(
    model: &Model,
    tensors: &[TensorView<'_>],
    nesting: &[Nested<()>],
) -> Result<StagedResult> {
    StagedRun::new(model, tensors, nesting, None, None).finish()
}

#[derive(Clone)]
enum LiveTensor<'a> {
    Input(TensorView<'a>),
    Owned(Tensor),
}

impl LiveTensor<'_> {
    fn view(&self) -> TensorView<'_> {
        match self {
            LiveTensor::Input(view) => *view,
            LiveTensor::Owned(tensor) => tensor.view(),
        }
    }

    fn to_tensor(&self) -> Tensor {
        match self {
            LiveTensor::Input(view) => view.to_tensor(),
            LiveTensor::Owned(tensor) => tensor.clone(),
        }
    }
}

/// A query result, and the stage after it. The first result is the shapes of the inputs.
struct TraceEntry<'a> {
    exact: QueryResult,
    /// The result with symbols, until the run backtracks to this entry.
    symbolic: Option<QueryResult>,
    external_inputs: Vec<LiveTensor<'a>>,
    /// Set once the stage has run.
    stage: Option<Arc<CachedStage>>,
    steps: Vec<StepTime>,
}

impl TraceEntry<'_> {
    fn get_query_result(&self) -> &QueryResult {
        self.symbolic.as_ref().unwrap_or(&self.exact)
    }
}

enum StageError {
    /// Exact sizes may avoid it.
    GuardFailed(Error),
    Fatal(Error),
}

fn into_guard_failure(error: impl Into<Error>) -> StageError {
    StageError::GuardFailed(error.into())
}

fn into_fatal(error: impl Into<Error>) -> StageError {
    StageError::Fatal(error.into())
}

struct StagedRun<'a> {
    model: &'a Model,
    inputs: &'a [TensorView<'a>],
    nesting: &'a [Nested<()>],
    /// Whether the inputs have been bound to the symbols that the file declares.
    has_declared_symbols: bool,
    repeat_count: Option<u32>,
    call_index: Option<usize>,
    bindings: Bindings,
    live_tensors: HashMap<Value, LiveTensor<'a>>,
    trace: Vec<TraceEntry<'a>>,
    /// The indices of the trace entries that the run has backtracked to.
    exact_entries: Vec<usize>,
    /// Whether it has added to the cache.
    has_added_to_cache: bool,
}

impl<'a> StagedRun<'a> {
    fn new(
        model: &'a Model,
        inputs: &'a [TensorView<'a>],
        nesting: &'a [Nested<()>],
        bindings: Option<Bindings>,
        repeat_count: Option<u32>,
    ) -> Self {
        let staged = &model.0.staged;
        Self {
            model,
            inputs,
            nesting,
            has_declared_symbols: bindings.is_some(),
            repeat_count,
            call_index: (!staged.is_deterministic)
                .then(|| staged.call_count.fetch_add(1, Ordering::Relaxed)),
            bindings: bindings.unwrap_or_default(),
            live_tensors: HashMap::new(),
            trace: Vec::new(),
            exact_entries: Vec::new(),
            has_added_to_cache: false,
        }
    }

    fn lock_cache(&self) -> MutexGuard<'a, StageCache> {
        self.model.0.staged.cache.lock()
    }

    fn finish(mut self) -> Result<StagedResult> {
        let last_stage = self.run_to_end();
        if self.has_added_to_cache {
            self.lock_cache().advance_epoch();
        }
        let Stage { results, end, .. } = &last_stage?.stage;
        Ok(StagedResult {
            tensors: results.iter().map(|value| self.live_tensors[value].to_tensor()).collect(),
            nesting: if let StageEnd::Outputs(nesting) = end {
                nesting.clone()
            } else {
                Vec::new()
            },
            steps: self.trace.into_iter().flat_map(|entry| entry.steps).collect(),
        })
    }

    /// Runs to the end, and gives the last stage.
    fn run_to_end(&mut self) -> Result<Arc<CachedStage>> {
        let describe_inputs = |symbolic: bool| {
            let tensor_counts = self.nesting.iter().map(|input| match input {
                Nested::Absent => Dim::from(-1),
                _ => input.tensors().len().into(),
            });
            let prefix_rank = |ty: Type| [vec![ty.rank().into()], ty.shape].concat();
            QueryResult::Sizes(
                tensor_counts
                    .chain(self.get_input_types(symbolic).into_iter().flat_map(prefix_rank))
                    .collect(),
            )
        };
        let external_inputs = self.inputs.iter().copied().map(LiveTensor::Input).collect();
        self.push_entry(describe_inputs(false), describe_inputs(true), external_inputs);
        loop {
            let error = match self.run_stages() {
                Ok(last_stage) => return Ok(last_stage),
                Err(StageError::Fatal(error)) => return Err(error),
                Err(StageError::GuardFailed(error)) => error,
            };
            let mut symbolic_indices = (0..self.trace.len())
                .filter(|&entry_index| self.trace[entry_index].symbolic.is_some());
            let backtrack_index = if self.exact_entries.len() < MAX_BACKTRACK_COUNT {
                symbolic_indices.next_back()
            } else {
                symbolic_indices.next()
            };
            let backtrack_index = backtrack_index.ok_or(error)?;
            self.exact_entries.push(backtrack_index);
            self.trace.truncate(backtrack_index + 1);
            (self.trace[backtrack_index].symbolic, self.trace[backtrack_index].stage) =
                (None, None);
        }
    }

    /// The types of the inputs, with the symbols that the file declares or without.
    fn get_input_types(&self, symbolic: bool) -> Vec<Type> {
        let ports = (symbolic && self.has_declared_symbols).then_some(self.model.0.source.inputs());
        let get_port_type = |(index, input): (usize, &TensorView<'_>)| match ports
            .and_then(|ports| ports[index].shape.as_ref())
        {
            Some(shape) => Type::new(input.dtype(), shape),
            None => get_type(input),
        };
        self.inputs.iter().enumerate().map(get_port_type).collect()
    }

    /// The id of the stage that ran before trace entry `entry`.
    fn get_parent_id(&self, entry: usize) -> Option<usize> {
        Some(self.trace[entry.checked_sub(1)?].stage.as_ref()?.id)
    }

    /// Appends a trace entry. It uses the `symbolic` result, unless that is known to fail.
    fn push_entry(
        &mut self,
        exact: QueryResult,
        symbolic: QueryResult,
        external_inputs: Vec<LiveTensor<'a>>,
    ) {
        let (entry_index, mut cache) = (self.trace.len(), self.lock_cache());
        let parent_id = self.get_parent_id(entry_index);
        let is_exact = symbolic == exact
            || self.exact_entries.len() > MAX_BACKTRACK_COUNT
            || self.exact_entries.contains(&entry_index)
            || cache.find_successor(parent_id, &exact).is_some()
            || matches!(cache.find_successor(parent_id, &symbolic), Some(None));
        let symbolic = (!is_exact).then_some(symbolic);
        self.trace.push(TraceEntry {
            exact,
            symbolic,
            external_inputs,
            stage: None,
            steps: Vec::new(),
        });
    }

    /// The stage after the last trace entry, if it has been imported.
    fn get_next_stage(&self) -> Option<Arc<CachedStage>> {
        let entry_index = self.trace.len() - 1;
        self.lock_cache()
            .find_successor(
                self.get_parent_id(entry_index),
                self.trace[entry_index].get_query_result(),
            )
            .flatten()
    }

    /// Runs from the last trace entry to the end, and gives the last stage.
    fn run_stages(&mut self) -> Result<Arc<CachedStage>, StageError> {
        while let Some(cached_stage) = self.get_next_stage() {
            self.run_stage(&cached_stage)?;
            if let StageEnd::Outputs(_) = cached_stage.stage.end {
                return Ok(cached_stage);
            }
        }
        self.import_and_run_stages()
    }

    /// Like [`run_stages`](Self::run_stages), but with the importer alongside to build what is missing.
    fn import_and_run_stages(&mut self) -> Result<Arc<CachedStage>, StageError> {
        self.has_added_to_cache = true;
        let (model, types) = (self.model, self.get_input_types(self.trace[0].symbolic.is_some()));
        let inputs: Vec<_> = types.into_iter().map(Input::Type).collect();
        let (mut stage_error, mut last_stage) = (None, None);
        let imported = model.0.source.import_stages(
            &apply_nesting(self.nesting, &inputs),
            &mut |entry_index, build| {
                if entry_index + 1 == self.trace.len() {
                    let cached_stage = self
                        .get_next_stage()
                        .map_or_else(|| self.cache_stage(entry_index, build()?), Ok)?;
                    if let Err(cause) = self.run_stage(last_stage.insert(cached_stage)) {
                        stage_error = Some(cause);
                        return Err(pulsenn_graph::Error::invalid("a stage has failed"));
                    }
                }
                Ok(self.trace.get(entry_index + 1).map(|entry| entry.get_query_result().clone()))
            },
        );
        match (stage_error, imported) {
            (Some(stage_error), _) => Err(stage_error),
            (None, Ok(())) => {
                last_stage.ok_or_else(|| into_fatal(Error::Invalid("no stage has run".into())))
            }
            (None, Err(error)) => {
                let entry_index = self.trace.len() - 1;
                if let Some(query_result) = &self.trace[entry_index].symbolic {
                    self.lock_cache().set_successor(
                        self.get_parent_id(entry_index),
                        query_result,
                        None,
                    );
                }
                Err(into_guard_failure(error))
            }
        }
    }

    fn cache_stage(&self, entry: usize, stage: Stage) -> pulsenn_graph::Result<Arc<CachedStage>> {
        let stage = Stage { graph: passes::simplify(&stage.graph)?, ..stage };
        Ok(self.lock_cache().add_stage(
            self.get_parent_id(entry),
            self.trace[entry].get_query_result(),
            stage,
        ))
    }

    fn get_plan(&mut self, cached_stage: &CachedStage) -> Result<Arc<OfflinePlan>, StageError> {
        let key = (
            cached_stage.id,
            cached_stage.symbols.iter().map(|dim| dim.bind(&self.bindings)).collect(),
        );
        if let Some(plan) = self.lock_cache().find_plan(&key) {
            return Ok(plan);
        }
        let graph = cached_stage.stage.graph.bind(&self.bindings).map_err(into_guard_failure)?;
        let plan =
            Arc::new(OfflinePlan::compile_single_pass(self.model, &graph).map_err(into_fatal)?);
        self.lock_cache().add_plan(key, plan.clone());
        self.has_added_to_cache = true;
        Ok(plan)
    }

    /// Runs the stage after the last trace entry, and appends an entry for the result of its query.
    fn run_stage(&mut self, cached_stage: &Arc<CachedStage>) -> Result<(), StageError> {
        let (stage, plan, entry_index) =
            (&cached_stage.stage, self.get_plan(cached_stage)?, self.trace.len() - 1);
        self.live_tensors.extend(
            stage
                .external_inputs
                .iter()
                .copied()
                .zip(self.trace[entry_index].external_inputs.clone()),
        );
        for (value, random_input) in &stage.random_inputs {
            let tensor = random_input
                .generate(&self.bindings, self.call_index)
                .map_err(into_guard_failure)?;
            self.live_tensors.insert(*value, LiveTensor::Owned(tensor));
        }
        let inputs: Vec<_> =
            stage.graph_inputs.iter().map(|value| self.live_tensors[value].view()).collect();
        let outputs = plan.run(self.model, &inputs).map_err(into_fatal)?;
        if let Some(repeat_count) = self.repeat_count {
            self.trace[entry_index].steps =
                plan.profile(self.model, &inputs, repeat_count).map_err(into_fatal)?;
        }
        self.live_tensors.extend(
            stage.graph_outputs.iter().copied().zip(outputs.into_iter().map(LiveTensor::Owned)),
        );
        self.trace[entry_index].stage = Some(cached_stage.clone());

        let StageEnd::Query(query, origin) = &stage.end else { return Ok(()) };
        let results: Vec<_> =
            stage.results.iter().map(|value| self.live_tensors[value].to_tensor()).collect();
        let (sizes, external_inputs) = match query {
            ShapeQuery::Contents => {
                let query_result = QueryResult::Contents(results[0].clone());
                self.push_entry(query_result.clone(), query_result, Vec::new());
                return Ok(());
            }
            ShapeQuery::Sizes => (results[0].to_i64s(), Vec::new()),
            ShapeQuery::Count(op) => {
                let (count, selected) =
                    op.apply(&results).map_err(|error| into_fatal(error.with_origin(origin)))?;
                (vec![count.try_into().unwrap_or(i64::MAX)], selected)
            }
        };
        let exact: Vec<_> = sizes.iter().copied().map(Dim::from).collect();
        let mut symbolic = exact.clone();
        for (index, dim) in symbolic.iter_mut().enumerate() {
            if SYMBOLIC_RANGE.contains(&sizes[index]) {
                *dim = QueryResult::symbol(entry_index + 1, index);
                self.bindings
                    .extend(dim.as_symbol().map(|symbol| (symbol.clone(), exact[index].clone())));
            }
        }
        let external_inputs = external_inputs.into_iter().map(LiveTensor::Owned).collect();
        self.push_entry(QueryResult::Sizes(exact), QueryResult::Sizes(symbolic), external_inputs);
        Ok(())
    }
}
