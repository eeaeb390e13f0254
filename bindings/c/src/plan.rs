//! Making plans, and running one on one layer.

use std::ffi::c_char;
use std::sync::Arc;

use kvpack::{Cast, Plan, PlanBuilder, Stores};

use crate::arguments::{constant, growable, optional, output, permanent, refuse_if, required};
use crate::backend;
use crate::buffer::{kvpack_buffer, kvpack_const_buffer};
use crate::format::kvpack_format;
use crate::request::{OwnedRequest, kvpack_request};
use crate::status::{Result, boundary, kvpack_status};
use {kvpack_cast::*, kvpack_stores::*};

/// A checked way from one format to another. Any number of threads may run it at once.
pub struct kvpack_plan(pub(crate) Arc<Plan>);

/// Permission to change the element type, and how.
#[repr(C)]
pub enum kvpack_cast {
    /// Move bits, and compute nothing.
    KVPACK_CAST_NONE = 0,
    /// Between f16, bf16 and f32, rounding to nearest even.
    KVPACK_CAST_ROUND = 501,
    /// From f16, bf16 or f32 to fp8: multiply by 1 / scale, saturate, and round to nearest even.
    KVPACK_CAST_QUANTIZE = 502,
}

/// Whether out-of-place writes go through the CPU's caches. The bytes are the same either way.
#[repr(C)]
pub enum kvpack_stores {
    /// Stream the jobs that are too large to stay in cache.
    KVPACK_STORES_AUTO = 0,
    /// Always write through the caches.
    KVPACK_STORES_CACHED = 601,
    /// Bypass the caches wherever the backend can.
    KVPACK_STORES_STREAMING = 602,
}

const STORES: &[(u32, Stores)] = &[
    (KVPACK_STORES_AUTO as u32, Stores::Auto),
    (KVPACK_STORES_CACHED as u32, Stores::Cached),
    (KVPACK_STORES_STREAMING as u32, Stores::Streaming),
];

/// The heads from `start` up to, but not including, `end`.
#[repr(C)]
pub struct kvpack_heads {
    pub start: usize,
    pub end: usize,
}

/// The options of a plan. Zero is the default of each.
#[repr(C)]
pub struct kvpack_options {
    /// sizeof(kvpack_options)
    pub struct_size: usize,
    /// If not NULL, only these heads of the source are moved.
    pub source_heads: *const kvpack_heads,
    /// Where the first of `source_heads` goes.
    pub destination_head: usize,
    /// A KVPACK_CAST_* constant.
    pub cast: u32,
    /// With KVPACK_CAST_QUANTIZE, the scale of the keys, and of a latent cache.
    pub key_scale: f32,
    /// With KVPACK_CAST_QUANTIZE, the scale of the values.
    pub value_scale: f32,
    /// A KVPACK_STORES_* constant.
    pub stores: u32,
    /// If not NULL, the name of a backend to force.
    pub backend: *const c_char,
}

impl kvpack_options {
    /// # Safety
    ///
    /// Each pointer in the options must be null, or point to what the header says.
    unsafe fn apply(&self, mut builder: PlanBuilder) -> Result<PlanBuilder> {
        // SAFETY: C promises that the pointers in its struct are valid.
        match unsafe { optional(self.source_heads, "options->source_heads") }? {
            Some(heads) => builder = builder.heads(heads.start..heads.end, self.destination_head),
            None => refuse_if(self.destination_head != 0, "options->destination_head needs source_heads")?,
        }
        if let Some(cast) = self.cast()? {
            builder = builder.cast(cast);
        }
        if !self.backend.is_null() {
            // SAFETY: as above.
            builder = builder.backend(unsafe { backend::named(self.backend) }?);
        }
        Ok(builder.stores(constant(self.stores, STORES, "options->stores", "KVPACK_STORES")?))
    }

    fn cast(&self) -> Result<Option<Cast>> {
        let &Self { key_scale, value_scale, .. } = self;
        let casts = [
            (KVPACK_CAST_NONE as u32, None),
            (KVPACK_CAST_ROUND as u32, Some(Cast::Round)),
            (KVPACK_CAST_QUANTIZE as u32, Some(Cast::Quantize { key_scale, value_scale })),
        ];
        let cast = constant(self.cast, &casts, "options->cast", "KVPACK_CAST")?;
        let has_stray_scales =
            self.cast != KVPACK_CAST_QUANTIZE as u32 && [key_scale, value_scale] != [0.0; 2];
        refuse_if(has_stray_scales, "the options' scales apply only to KVPACK_CAST_QUANTIZE")?;
        Ok(cast)
    }
}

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
            builder = growable(options, "options")?.apply(builder)?;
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
