//! Memory between two inaccessible pages. They catch what AddressSanitizer cannot see: streaming stores,
//! masked accesses and tile instructions.

use std::{io, ptr, slice};

use kvpack::{Buffer, BufferMut};

const CANARY: u8 = 0xc5;

/// Where a buffer lies between its guard pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// So many elements after the first guard page.
    AfterStart(usize),
    /// Against the second guard page.
    AtEnd,
}

/// A zeroed buffer with a guard page on either side, and canary bytes in whatever room is left.
///
/// Pages that are never touched take no memory.
#[derive(Debug)]
pub struct Guarded {
    /// The accessible pages.
    pages: *mut [u8],
    start: usize,
    len: usize,
}

impl Guarded {
    /// A buffer of `len` bytes, for elements of `element_size`.
    pub fn new(len: usize, element_size: usize, placement: Placement) -> Self {
        let (start, room) = match placement {
            Placement::AfterStart(elements) => {
                (elements * element_size, (elements * element_size + len).next_multiple_of(page()))
            }
            Placement::AtEnd => (len.next_multiple_of(page()) - len, len.next_multiple_of(page())),
        };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping disturbs no other memory.
        let mapping =
            unsafe { libc::mmap(ptr::null_mut(), room + 2 * page(), libc::PROT_NONE, flags, -1, 0) };
        assert_ne!(mapping, libc::MAP_FAILED, "mmap: {}", io::Error::last_os_error());
        let pages = ptr::slice_from_raw_parts_mut(mapping.cast::<u8>().wrapping_add(page()), room);
        let mut guarded = Self { pages, start, len };
        guarded.protect(libc::PROT_READ | libc::PROT_WRITE);
        guarded.pages_mut()[..start].fill(CANARY);
        guarded.pages_mut()[start + len..].fill(CANARY);
        guarded
    }

    /// The buffer.
    pub fn bytes(&self) -> &[u8] {
        &self.pages()[self.start..][..self.len]
    }

    /// The buffer.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let (start, len) = (self.start, self.len);
        &mut self.pages_mut()[start..][..len]
    }

    /// Whether the bytes between the buffer and its guard pages are as they were.
    pub fn canaries_intact(&self) -> bool {
        let (before, after) = (&self.pages()[..self.start], &self.pages()[self.start + self.len..]);
        before.iter().chain(after).all(|&byte| byte == CANARY)
    }

    /// How many bytes lie in pages that have been read or written.
    pub fn touched_bytes(&self) -> usize {
        let mut pages = vec![0u8; self.pages.len() / page()];
        // SAFETY: the range is mapped, and `pages` has a byte for each of its pages.
        let status = unsafe { libc::mincore(self.pages.cast(), self.pages.len(), pages.as_mut_ptr().cast()) };
        assert_eq!(status, 0, "mincore: {}", io::Error::last_os_error());
        pages.iter().filter(|&&state| state & 1 == 1).count() * page()
    }

    /// Makes any later write a crash.
    pub(crate) fn make_read_only(&mut self) {
        self.protect(libc::PROT_READ);
    }

    fn protect(&mut self, protection: libc::c_int) {
        // qemu refuses an empty range.
        if self.pages.is_empty() {
            return;
        }
        // SAFETY: the pages are this value's own, and nothing borrows them.
        let status = unsafe { libc::mprotect(self.pages.cast(), self.pages.len(), protection) };
        assert_eq!(status, 0, "mprotect: {}", io::Error::last_os_error());
    }

    fn pages(&self) -> &[u8] {
        // SAFETY: the pages are readable and initialised until this value is dropped.
        unsafe { slice::from_raw_parts(self.pages.cast(), self.pages.len()) }
    }

    fn pages_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.pages.cast(), self.pages.len()) }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping that `new` made, and nothing borrows it.
        unsafe { libc::munmap(self.pages.wrapping_byte_sub(page()).cast(), self.pages.len() + 2 * page()) };
    }
}

/// The memory of a cache of one or two buffers.
pub fn buffer(buffers: &[Guarded]) -> Buffer<'_> {
    Buffer::from_bytes(buffers[0].bytes(), buffers.get(1).map(Guarded::bytes))
}

/// The memory of a cache of one or two buffers.
pub fn buffer_mut(buffers: &mut [Guarded]) -> BufferMut<'_> {
    let (keys, values) = buffers.split_first_mut().expect("a cache has a buffer");
    BufferMut::from_bytes(keys.bytes_mut(), values.first_mut().map(Guarded::bytes_mut))
}

fn page() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
