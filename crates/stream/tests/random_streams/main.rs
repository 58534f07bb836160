//! Streams on the reference back end must equal the reference's whole run.

mod attention;
mod reference_backend;

use pulsenn_testing::random_stream::{verify_random_batches, verify_random_streams};
use reference_backend::ReferenceBackend;

#[test]
fn random_streams_equal_the_whole_run() {
    verify_random_streams(&ReferenceBackend, 1500, 1e-5);
}

#[test]
fn batch_members_equal_unbatched_streams() {
    verify_random_batches(&ReferenceBackend, 200);
}
