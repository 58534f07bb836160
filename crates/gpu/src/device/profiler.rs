//! Times dispatches with the device's timestamps.

use std::ops::Range;
use std::time::{Duration, Instant};

use pulsenn_graph::Result;
use wgpu::BufferUsages;

use super::Segment;
use super::executor::Execution;

impl Execution<'_> {
    /// Runs the dispatches of `segment`, and adds the time of each to its step's entry of `times`.
    /// Without timestamp queries, each is a submission that the host's clock times.
    pub fn time_dispatches(&self, segment: &Segment, times: &mut [Duration]) -> Result<()> {
        let gpu = &self.program.gpu;
        if gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            let max_len = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;
            for dispatches in self.list_submissions(segment) {
                for start in dispatches.clone().step_by(max_len) {
                    self.time_with_queries(start..dispatches.end.min(start + max_len), times)?;
                }
            }
            return Ok(());
        }
        for index in segment.dispatches.clone() {
            let (mut encoder, start) = (gpu.create_encoder(), Instant::now());
            self.record_pass(&mut encoder, index..index + 1, None);
            gpu.wait_for_submission(gpu.queue.submit([encoder.finish()]), self.program.timeout)?;
            times[self.program.dispatches[index].step_index] += start.elapsed();
        }
        Ok(())
    }

    fn time_with_queries(&self, dispatches: Range<usize>, times: &mut [Duration]) -> Result<()> {
        let gpu = &self.program.gpu;
        let (count, byte_len) =
            (2 * dispatches.len() as u32, size_of::<[u64; 2]>() * dispatches.len());
        let descriptor =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
        let (query_set, mut encoder) =
            (&gpu.device.create_query_set(&descriptor), gpu.create_encoder());
        for (query_index, index) in (0..).step_by(2).zip(dispatches.clone()) {
            let writes = wgpu::ComputePassTimestampWrites {
                query_set,
                beginning_of_pass_write_index: Some(query_index),
                end_of_pass_write_index: Some(query_index + 1),
            };
            self.record_pass(&mut encoder, index..index + 1, Some(writes));
        }
        let resolved =
            gpu.create_buffer(byte_len, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC);
        encoder.resolve_query_set(query_set, 0..count, &resolved, 0);
        let timestamps: Vec<[u64; 2]> =
            bytemuck::pod_collect_to_vec(&gpu.download_buffer(encoder, &resolved, 0..byte_len)?);
        let (nanoseconds_per_tick, mut previous_end) =
            (f64::from(gpu.queue.get_timestamp_period()), 0);
        for (dispatch, [start, end]) in self.program.dispatches[dispatches].iter().zip(timestamps) {
            // A pass may write its first timestamp while it still waits for the previous pass.
            let ticks = end.saturating_sub(start.max(previous_end));
            times[dispatch.step_index] +=
                Duration::from_nanos((ticks as f64 * nanoseconds_per_tick) as u64);
            previous_end = end;
        }
        Ok(())
    }
}
