//! Streams on the compiled kernels must equal the reference's whole run.

mod allocation;

use pulsenn::{Compiler, Model};
use pulsenn_testing::random_stream::{verify_random_batches, verify_random_streams};

fn create_compiler() -> Compiler {
    Compiler::new(Model::options()).unwrap()
}

#[test]
fn compiled_random_streams_equal_the_whole_run() {
    verify_random_streams(&create_compiler(), 500, 1e-4);
}

#[test]
fn compiled_batch_members_equal_unbatched_streams() {
    verify_random_batches(&create_compiler(), 300);
}
