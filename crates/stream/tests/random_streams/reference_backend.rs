//! The reference evaluation as a back end. Storage that must not be read is filled with NaN.

use pulsenn_graph::{Graph, Port, Result, Tensor, reference};
use pulsenn_stream::{Backend, Program};

pub struct ReferenceBackend;

pub struct ReferenceProgram {
    graph: Graph,
    states: Vec<(usize, usize)>,
}

#[derive(Clone, Default)]
pub struct TensorArena {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl Backend for ReferenceBackend {
    type Program = ReferenceProgram;

    fn compile(&self, graph: &Graph, states: &[(usize, usize)]) -> Result<ReferenceProgram> {
        for &(input, output) in states {
            assert_eq!(
                graph.ty(graph.inputs()[input].value),
                graph.ty(graph.outputs()[output].value)
            );
        }
        Ok(ReferenceProgram { graph: graph.clone(), states: states.to_vec() })
    }
}

impl ReferenceProgram {
    fn allocate_tensors(&self, ports: &[Port]) -> Vec<Tensor> {
        let types = ports.iter().map(|port| self.graph.ty(port.value));
        types.map(|ty| Tensor::zeros(ty.dtype, &ty.static_shape().unwrap())).collect()
    }
}

impl TensorArena {
    fn poison_inputs(&mut self) {
        self.inputs.iter_mut().for_each(|input| input.bytes_mut().fill(0xff));
    }
}

impl Program for ReferenceProgram {
    type Arena = TensorArena;

    fn reserve(&self, _: &mut TensorArena) {}

    fn init_arena(&self, arena: &mut TensorArena) {
        arena.inputs = self.allocate_tensors(self.graph.inputs());
        arena.poison_inputs();
        arena.outputs.clear();
    }

    fn input<'a>(&self, arena: &'a mut TensorArena, index: usize) -> &'a mut [u8] {
        arena.outputs.clear();
        arena.inputs[index].bytes_mut()
    }

    fn run(&self, arena: &mut TensorArena) -> Result<()> {
        arena.outputs = reference::run(&self.graph, &arena.inputs)?;
        arena.poison_inputs();
        for &(input, output) in &self.states {
            arena.inputs[input] = arena.outputs[output].clone();
        }
        Ok(())
    }

    fn output<'a>(&self, arena: &'a TensorArena, index: usize) -> &'a [u8] {
        arena.outputs[index].bytes()
    }

    fn load_state(&self, arena: &mut TensorArena, slot: usize, bytes: &[u8]) {
        arena.inputs[self.states[slot].0].bytes_mut().copy_from_slice(bytes);
    }

    fn save_state(&self, arena: &TensorArena, slot: usize, bytes: &mut [u8]) {
        bytes.copy_from_slice(arena.inputs[self.states[slot].0].bytes());
    }

    fn is_on_host(&self) -> bool {
        true
    }

    fn init_arena_preserving_caches(&self, arena: &mut TensorArena, cache_count: usize) {
        let previous_inputs = std::mem::take(&mut arena.inputs);
        self.init_arena(arena);
        for (slot, cache) in arena.inputs[..cache_count].iter_mut().enumerate() {
            let zeros = Tensor::zeros(cache.dtype(), cache.shape());
            cache.bytes_mut().copy_from_slice(previous_inputs.get(slot).unwrap_or(&zeros).bytes());
        }
    }

    fn state_mut<'a>(&self, arena: &'a mut TensorArena, slot: usize) -> &'a mut [u8] {
        arena.inputs[slot].bytes_mut()
    }

    fn output_mut<'a>(&self, arena: &'a mut TensorArena, index: usize) -> &'a mut [u8] {
        if arena.outputs.is_empty() {
            arena.outputs = self.allocate_tensors(self.graph.outputs());
        }
        arena.outputs[index].bytes_mut()
    }

    fn copy_states(
        &self,
        (source_arena, source_slot): (&TensorArena, Option<usize>),
        _: &Self,
        (target_arena, target_slot): (&mut TensorArena, Option<usize>),
    ) {
        for &(input, _) in &self.states {
            let (source, target) =
                (source_arena.inputs[input].bytes(), target_arena.inputs[input].bytes_mut());
            let len = source.len().min(target.len());
            let [source_offset, target_offset] =
                [source_slot, target_slot].map(|slot| slot.unwrap_or(0) * len);
            target[target_offset..][..len].copy_from_slice(&source[source_offset..][..len]);
        }
    }
}
