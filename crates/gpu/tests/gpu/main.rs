//! Compares the GPU back end with the reference.
//!
//! The tests need an adapter, so they run with `--include-ignored`.
//! `PULSENN_CASES` sets the number of random graphs.

mod attention;
mod caches;
mod elementwise;
mod gemm;
mod harness;
mod limits;
mod random_graphs;
mod reduce;
mod subgroups;
