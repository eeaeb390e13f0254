//! Making plans, and running one on one layer.

use std::ffi::c_char;
use std::sync::Arc;

use kvpack::Plan;

use crate::arguments::{output, permanent, required};
use crate::buffer::{kvpack_buffer, kvpack_const_buffer};
use crate::format::kvpack_format;
use crate::options::{kvpack_heads, kvpack_options};
use crate::request::{OwnedRequest, kvpack_request};
use crate::status::{boundary, kvpack_status};

/// A checked way from one format to another. Any number of threads may run it at once.
pub struct kvpack_plan(pub(crate) Arc<Plan>);

/// Makes a plan from one format to another. `options` may be NULL. After an error `*plan` is NULL.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_plan_new(
    source: *const kvpack_format,
    destination: *const kvpack_format,
    options: *const kvpack_options,
    plan: *mut *mut kvpack_plan,
) -> kvpack_status {
    // SAFETY: the header's contract.
    boundary(|| unsafe {
        let plan = output(plan, "plan")?.write(std::ptr::null_mut());
        let source = kvpack_format::read(source, "source")?;
        let mut builder = Plan::builder(source, kvpack_format::read(destination, "destination")?);
        if !options.is_null() {
            builder = kvpack_options::read(options)?.apply(builder)?;
        }
        *plan = Box::into_raw(Box::new(kvpack_plan(Arc::new(builder.build()?))));
        Ok(())
    })
}

/// Frees a plan; NULL is ignored. Jobs that it was added to keep working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_plan_free(plan: *mut kvpack_plan) {
    if !plan.is_null() {
        // SAFETY: it came from `kvpack_plan_new`, and C gives it up.
        drop(unsafe { Box::from_raw(plan) });
    }
}

/// The name of the backend that does the plan's work. It lasts for ever.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_plan_backend(
    plan: *const kvpack_plan,
    name: *mut *const c_char,
) -> kvpack_status {
    boundary(|| {
        // SAFETY: the header's contract.
        let (plan, name) = unsafe { (required(plan, "plan")?, output(name, "name")?) };
        name.write(permanent(plan.0.backend().name()));
        Ok(())
    })
}

/// Converts the requested blocks of one layer where they lie, on the calling thread.
///
/// A request whose two sides differ moves tokens within the layer, and reads every token before it writes any.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_run_in_place(
    plan: *const kvpack_plan,
    cache: kvpack_buffer,
    request: *const kvpack_request,
) -> kvpack_status {
    // SAFETY: the header's contract.
    boundary(|| unsafe {
        let (plan, request) = (required(plan, "plan")?, OwnedRequest::read(request)?);
        Ok(plan.0.run_in_place(cache.borrow("cache")?, request.borrow())?)
    })
}

/// Converts the requested tokens of one layer into other memory, on the calling thread.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_run(
    plan: *const kvpack_plan,
    source: kvpack_const_buffer,
    destination: kvpack_buffer,
    request: *const kvpack_request,
) -> kvpack_status {
    // SAFETY: the header's contract.
    boundary(|| unsafe {
        let (plan, request) = (required(plan, "plan")?, OwnedRequest::read(request)?);
        Ok(plan.0.run(source.borrow("source")?, destination.borrow("destination")?, request.borrow())?)
    })
}

/// The KV heads that `rank` holds when a model's `heads` are shared out over `ranks` tensor-parallel ranks.
///
/// With more ranks than heads, neighbouring ranks hold the same head.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_heads_of_rank(
    heads: usize,
    ranks: usize,
    rank: usize,
    held: *mut kvpack_heads,
) -> kvpack_status {
    boundary(|| {
        let range = kvpack::heads_of_rank(heads, ranks, rank)?;
        // SAFETY: the header's contract.
        unsafe { output(held, "held") }?.write(kvpack_heads { start: range.start, end: range.end });
        Ok(())
    })
}
