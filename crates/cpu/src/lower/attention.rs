//! Attention, on keys and values where they lie.

use pulsenn_graph::Node;
use pulsenn_graph::op::{Attention, Zeroed};
use pulsenn_kernels::{self as kernels, AttentionBias, KvSegment, StridedRows};
use pulsenn_plan::{Address, View};

use super::{Lowering, buffers_of, row_major_order};

/// Keys in more runs than this are copied. A cache and the new keys make two, and a ring three.
const MAX_RUNS: usize = 4;

/// For each group where a run starts, and the distance between its rows.
type Rows = (Vec<Address>, usize);

/// Cuts the keys into runs that are evenly spaced in both tables, which have `keys` rows a group.
fn runs(tables: [&[Address]; 2], keys: usize) -> Option<Vec<(usize, [Rows; 2])>> {
    let (mut runs, mut start) = (Vec::new(), 0);
    while start < keys {
        let sides = tables.map(|table| {
            let next = table[(start + 1).min(keys - 1)];
            let stride = next.offset.saturating_sub(table[start].offset);
            (table[start..].iter().step_by(keys).copied().collect::<Vec<_>>(), stride as usize)
        });
        let follows = |key: &usize| {
            tables.iter().zip(&sides).all(|(table, (starts, stride))| {
                let wanted = starts.iter().map(|first| first.plus(((key - start) * stride) as i64));
                let has_room = *stride == 0 || !starts.contains(&Address::ZEROS);
                (has_room || *key == start)
                    && table[*key..].iter().step_by(keys).copied().eq(wanted)
            })
        };
        let len = (start..keys).take_while(follows).count();
        runs.push((len, sides));
        (runs.len() <= MAX_RUNS).then_some(())?;
        start += len;
    }
    Some(runs)
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, node: &Node, attention: Attention) {
        let shape = self.shape(node.outputs[0]);
        let (rank, mut views) = (shape.len() - 2, Vec::new());
        let (queries, width) = (shape[rank], shape[rank + 1]);
        let &[keys, size] = &self.shape(node.inputs[1])[rank..] else { return };
        let spread =
            |view: &View, leading: &[usize]| view.expand(&[leading, &view.shape[rank..]].concat());

        // Heads along which neither keys nor values change form a group, and come innermost.
        let mut pair = [1, 2].map(|at| self.view(node.inputs[at]));
        let is_shared = |axis: &usize| pair.iter().all(|view| view.shape[*axis] == 1);
        let (inner, outer): (Vec<_>, Vec<_>) = (0..rank).partition(is_shared);
        let heads = inner.iter().map(|&axis| shape[axis]).product();
        let mut groups = shape[..rank].to_vec();
        inner.iter().for_each(|&axis| groups[axis] = 1);
        let order = [&outer[..], &[rank], &inner].concat();

        pair = pair.map(|view| self.rows(view).0);
        let runs = loop {
            let tables =
                [0, 1].map(|at| spread(&pair[at], &groups).starts(&row_major_order(rank + 1)));
            match runs([&tables[0], &tables[1]], keys) {
                Some(runs) => break runs,
                None => pair = pair.map(|view| self.copy(&view, &row_major_order(rank + 2), 1)),
            }
        };
        let q = self.view(node.inputs[0]);
        let q = spread(&self.rows(q).0, &shape[..rank]);
        let bias = node.inputs.get(3).map(|&bias| {
            let mut bias = self.view(bias);
            bias = bias.expand(&[&bias.shape[..=rank], &[keys]].concat());
            if bias.whole().is_none() || bias.stride(&[rank + 1], 1) != Some(1) {
                bias = self.copy(&bias, &row_major_order(rank + 2), 1);
            }
            let rows = bias.expand(&[&shape[..=rank], &[keys]].concat()).starts(&order);
            views.push(bias);
            rows
        });
        // Exports join the heads of each query next, so these lie together.
        let mut layout = row_major_order(rank + 2);
        layout[usize::from(rank > 1)..=rank].rotate_right(1);
        self.define(node.outputs[0], &layout);
        let result = self.view(node.outputs[0]);
        let (starts, out) = (q.starts(&order), result.starts(&order));
        views.extend([q, result].into_iter().chain(pair));

        let spans: Vec<_> =
            (0..queries).map(|query| attention.band.key_range(query, keys)).collect();
        let (count, pairs) =
            (out.len() / queries, spans.iter().map(|span| span.len()).sum::<usize>());
        let name = format!("attention {count} heads of {queries}x{keys}x{size}");
        self.push(
            name,
            2 * count * pairs * (size + width),
            buffers_of(&views),
            move |linker, _| {
                let spaced = |(starts, stride): &Rows| StridedRows {
                    group_offsets: linker.table(starts),
                    row_stride: *stride,
                };
                let run = |(len, [keys, values]): &(usize, [Rows; 2])| KvSegment {
                    len: *len,
                    keys: spaced(keys),
                    values: spaced(values),
                };
                let kernel = kernels::Attention {
                    qk_head_dim: size,
                    v_head_dim: width,
                    heads_per_group: heads,
                    visible_keys: spans,
                    scale: attention.scale,
                    softcap: attention.softcap,
                    bias: bias.map(|rows| AttentionBias {
                        source: linker.source(rows[0].buffer),
                        row_offsets: linker.table(&rows),
                    }),
                    mask_threshold: attention.floor,
                    zeroed_rows: match attention.zeroed {
                        Zeroed::Never => kernels::ZeroedRows::Never,
                        Zeroed::FullyMasked => kernels::ZeroedRows::FullyMasked,
                        Zeroed::NonFinite => kernels::ZeroedRows::NonFinite,
                    },
                    query_rows: linker.table(&starts),
                    kv_segments: runs.iter().map(run).collect(),
                    out_rows: linker.table(&out),
                    log_sum_exp_offsets: None,
                };
                vec![kernel.build(linker.isa).into()]
            },
        );
    }
}
