//! Kernels that read elements through an offset table.

pub(crate) mod gather;
