//! The analyses and programs that the streams of one model share.

use std::sync::Arc;

use pulsenn_stream::LruCache;

use super::derived::Analysis;
use super::request::Request;
use super::stateful::StatefulPrograms;

/// The distinct requests of each kind that a model caches.
const MAX_CACHED_REQUESTS: usize = 8;

/// No entry holds the model, which would be a reference cycle.
pub(crate) struct StreamCache {
    pub(super) stateful_programs: LruCache<Request, Arc<StatefulPrograms>>,
    pub(super) analyses: LruCache<Request, Analysis>,
}

impl Default for StreamCache {
    fn default() -> Self {
        Self {
            stateful_programs: LruCache::new(MAX_CACHED_REQUESTS),
            analyses: LruCache::new(MAX_CACHED_REQUESTS),
        }
    }
}
