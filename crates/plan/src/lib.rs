//! What a back end needs to turn a graph into steps over one arena.
//!
//! A [`View`] says where each element of a value lies, so that operators which only move elements
//! cost nothing until a kernel reads through them. [`place`] gives each buffer its offset.

#![forbid(unsafe_code)]

mod arena;
mod copies;
mod reshape;
mod rows;
mod view;

pub use arena::{Lifetime, place};
pub use copies::{Run, RunAxis};
pub use rows::{Address, outer_sum};
pub use view::{Buffer, HOLE, Piece, Table, View};

#[cfg(test)]
mod tests;
