//! The executor: it runs a linked program over one arena, on one thread or on a thread pool.

mod arena;
mod parallel;
pub(crate) mod program;
mod state;
mod thread_pool;

pub use arena::Arena;
pub(crate) use state::StateLayout;
pub(crate) use thread_pool::ThreadPool;
