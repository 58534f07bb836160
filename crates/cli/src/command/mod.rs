//! One module for each subcommand.

pub mod bench;
pub mod check;
pub mod compress;
pub mod inspect;
mod kernels;
pub mod run;
pub mod stream;
mod timeline;
