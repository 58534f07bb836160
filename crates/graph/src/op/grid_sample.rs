//! Interpolation of an image at coordinates computed at run time.

/// The attributes of an [`Op::GridSample`](crate::Op::GridSample).
///
/// The operands are an image `[batch, channels, ..]` and, for each of its one to three spatial
/// axes, coordinates `[batch, ..]` of one shape. Element `i` of an axis lies at coordinate `i`. The
/// result is `[batch, channels, ..]`, with the coordinates' later axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct GridSample {
    pub interpolation: Interpolation,
    pub padding: GridPadding,
}

/// The interpolation kernel along each axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Interpolation {
    /// The nearest element, with ties to the even index.
    Nearest,
    /// Two taps.
    Linear,
    /// Four taps, by cubic convolution with a coefficient of -0.75.
    Cubic,
}

/// The value of elements outside the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GridPadding {
    /// Zero, whatever their weight.
    Zeros,
    /// The nearest border element.
    Border,
    /// Reflection about the centers of the border elements.
    ReflectAtCenters,
    /// Reflection about the image's edges, half an element outside those centers.
    ReflectAtEdges,
}
