//! Thread state that a backend's kernels need, and that the caller must get back.

use std::marker::PhantomData;

/// The caller's state, in whatever form the backend keeps it.
#[repr(C, align(64))]
pub struct Saved([u8; 64]);

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// A few tokens of a tile, fewer than this, do without it, which keeps one token cheap.
    pub from_rows: usize,
    pub enter: unsafe extern "C" fn(*mut Saved),
    pub leave: unsafe extern "C" fn(*const Saved),
}

/// Gives the thread its state back when dropped, so it must stay on that thread.
pub struct SetupGuard {
    saved: Saved,
    leave: unsafe extern "C" fn(*const Saved),
    thread: PhantomData<*const ()>,
}

impl Setup {
    /// # Safety
    ///
    /// The backend can run here.
    pub unsafe fn begin(self) -> SetupGuard {
        let mut saved = Saved([0; 64]);
        // SAFETY: the caller vouches for the backend.
        unsafe { (self.enter)(&raw mut saved) };
        SetupGuard { saved, leave: self.leave, thread: PhantomData }
    }
}

impl Drop for SetupGuard {
    fn drop(&mut self) {
        // SAFETY: `enter` ran on this thread, and wrote `saved`.
        unsafe { (self.leave)(&raw const self.saved) }
    }
}
