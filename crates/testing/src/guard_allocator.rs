//! With `PULSENN_GUARD_PAGES` set, every `f32` buffer starts or ends at a guard page.
//!
//! This detects out-of-bounds accesses on any instruction set, including those that valgrind lacks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Install it with `#[global_allocator]`.
pub struct GuardAllocator;

/// The page size and the size of `layout` rounded up to pages, or `None` if it gets no guard pages.
fn get_guarded_size(layout: Layout) -> Option<(usize, usize)> {
    // SAFETY: no test changes the environment. Unlike `std::env`, these calls allocate nothing.
    static PAGE_SIZE: LazyLock<Option<usize>> = LazyLock::new(|| unsafe {
        let is_enabled = !libc::getenv(c"PULSENN_GUARD_PAGES".as_ptr()).is_null();
        is_enabled.then(|| libc::sysconf(libc::_SC_PAGESIZE) as usize)
    });
    let is_f32_buffer = layout.align() == align_of::<f32>() && layout.size() >= 64;
    PAGE_SIZE
        .filter(|_| is_f32_buffer)
        .map(|page_size| (page_size, layout.size().next_multiple_of(page_size)))
}

// SAFETY: a guarded block lies in a mapping of its own, at a multiple of four bytes from either end
// of its writable pages, and less than a page from their start. Other blocks are the system's.
unsafe impl GlobalAlloc for GuardAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let Some((page_size, len)) = get_guarded_size(layout) else {
            // SAFETY: the caller's layout is passed on.
            return unsafe { System.alloc(layout) };
        };
        let is_at_start = COUNT.fetch_add(1, Relaxed).is_multiple_of(5);
        let offset = if is_at_start { 0 } else { len - layout.size().next_multiple_of(4) };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is new, and every address here lies within it.
        unsafe {
            let base = libc::mmap(
                std::ptr::null_mut(),
                len + 2 * page_size,
                libc::PROT_NONE,
                flags,
                -1,
                0,
            );
            let access = libc::PROT_READ | libc::PROT_WRITE;
            if base == libc::MAP_FAILED
                || libc::mprotect(base.byte_add(page_size), len, access) != 0
            {
                return std::ptr::null_mut();
            }
            base.byte_add(page_size + offset).cast()
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `alloc` made the block in the same way, since it had the same layout.
        unsafe {
            let Some((page_size, len)) = get_guarded_size(layout) else {
                return System.dealloc(block, layout);
            };
            libc::munmap(
                block.sub(block.addr() % page_size + page_size).cast(),
                len + 2 * page_size,
            );
        }
    }
}
