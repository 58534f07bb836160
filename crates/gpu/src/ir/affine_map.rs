//! Affine functions of an element's indices.

/// `offset + strides · indices`. An axis of size 1 has stride 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AffineMap {
    pub offset: i64,
    pub strides: Vec<i64>,
}

/// Adjacent axes that an [`AffineMap`] traverses with a single stride.
#[derive(Clone, Copy)]
pub(crate) struct CoalescedAxis {
    /// The innermost of the coalesced axes.
    pub axis: usize,
    pub len: usize,
    pub stride: i64,
}

impl AffineMap {
    pub fn new(shape: &[usize], offset: i64, strides: impl IntoIterator<Item = i64>) -> Self {
        let strides = strides.into_iter().zip(shape);
        let strides = strides.map(|(stride, &len)| if len == 1 { 0 } else { stride });
        Self { offset, strides: strides.collect() }
    }

    /// The map from indices of `shape` to the row-major flat index.
    pub fn row_major(shape: &[usize]) -> Self {
        Self::new(
            shape,
            0,
            pulsenn_graph::row_major_strides(shape).into_iter().map(|stride| stride as i64),
        )
    }

    /// The map from indices of `shape` to the index along `axis`.
    pub fn for_axis(shape: &[usize], axis: usize) -> Self {
        Self::new(shape, 0, (0..shape.len()).map(|other| i64::from(other == axis)))
    }

    pub fn add_offset(self, delta: i64) -> Self {
        Self { offset: self.offset + delta, ..self }
    }

    /// The largest value over `shape`, or `None` if the offset or a stride is negative.
    pub fn max_value(&self, shape: &[usize]) -> Option<usize> {
        let extent =
            |(&stride, len): (&i64, &usize)| Some(usize::try_from(stride).ok()? * (len - 1));
        self.strides.iter().zip(shape).map(extent).chain([self.offset.try_into().ok()]).sum()
    }

    /// Coalesces `axes` of `shape`, given outermost first. The result is innermost first.
    pub fn coalesce_axes(
        &self,
        shape: &[usize],
        axes: impl DoubleEndedIterator<Item = usize>,
    ) -> Vec<CoalescedAxis> {
        let mut coalesced = Vec::<CoalescedAxis>::new();
        for axis in axes.rev().filter(|&axis| shape[axis] > 1) {
            let (len, stride) = (shape[axis], self.strides[axis]);
            match coalesced.last_mut() {
                Some(inner) if inner.stride * inner.len as i64 == stride => inner.len *= len,
                _ => coalesced.push(CoalescedAxis { axis, len, stride }),
            }
        }
        coalesced
    }

    /// The same function of the row-major index over `new_shape`, or `None` if that is not affine.
    pub fn reshape(&self, old_shape: &[usize], new_shape: &[usize]) -> Option<Self> {
        let mut remaining = self.coalesce_axes(old_shape, 0..old_shape.len());
        remaining.reverse();
        let mut strides = vec![0; new_shape.len()];
        for (axis, &len) in new_shape.iter().enumerate().rev().filter(|(_, len)| **len > 1) {
            let inner = remaining.last_mut().filter(|inner| inner.len.is_multiple_of(len))?;
            strides[axis] = inner.stride;
            (inner.len, inner.stride) = (inner.len / len, inner.stride * len as i64);
            remaining.pop_if(|inner| inner.len == 1);
        }
        Some(Self { offset: self.offset, strides })
    }

    /// Calls `visit` with the value at every index of `shape`, in row-major order.
    pub fn for_each(&self, shape: &[usize], mut visit: impl FnMut(usize)) {
        fn visit_axes(axes: &[CoalescedAxis], start: i64, visit: &mut impl FnMut(usize)) {
            let offsets = |&CoalescedAxis { len, stride, .. }| {
                (0..len as i64).map(move |index| start + index * stride)
            };
            match axes {
                [] => visit(start as usize),
                [axis] => offsets(axis).for_each(|offset| visit(offset as usize)),
                [inner @ .., axis] => {
                    offsets(axis).for_each(|offset| visit_axes(inner, offset, visit));
                }
            }
        }
        visit_axes(&self.coalesce_axes(shape, 0..shape.len()), self.offset, &mut visit);
    }
}
