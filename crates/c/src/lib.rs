//! The C interface, from which `include/pulsenn.h` is generated.
//!
//! # Safety
//! Every function has the same contract. A pointer is null, which is an error unless it says
//! otherwise, or is valid for what it points to during the call. Strings are NUL-terminated. A handle
//! came from this library and has not been freed, and only a model is used by two threads at once.

#![allow(clippy::missing_safety_doc)]

mod builder;
mod filter;
mod model;
mod status;
mod stream;
mod tensor;
