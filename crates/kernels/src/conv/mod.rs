//! Convolutions that are not one indirect [`Gemm`](crate::Gemm): depthwise, Winograd and Toom-Cook.

pub(crate) mod depthwise;
mod depthwise_sliding;
pub(crate) mod toom_cook;
pub(crate) mod winograd;
