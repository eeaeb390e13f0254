//! A job of the sweep over all its layers, through kvpack's Rust and C interfaces.
//!
//! `sweep.py` describes it once, in the structs of `kvpack.h`, which every native entrant reads.

use std::ffi::c_void;
use std::ptr::{null_mut, slice_from_raw_parts_mut};
use std::slice;

use kvpack::{Backend, Buffer, BufferMut, Cast, DType, Format, Job, Layout, Order, Plan};
use kvpack::{Request, Rotary, Shape, Tokens};

use crate::plain::Tables;

/// The start of a `kvpack_format`.
#[repr(C)]
struct CFormat(usize, [u32; 4], [usize; 5]);

impl CFormat {
    fn format(&self) -> kvpack::Result<Format> {
        let Self(_, [dtype, layout, _, order], [blocks, heads, block_size, key_dim, value_dim]) = *self;
        let dtype = [DType::F16, DType::Bf16, DType::F32, DType::F8E4M3][dtype as usize - 101];
        let order = [Order::HeadMajor, Order::TokenMajor][order as usize - 401];
        Format::fused(dtype, Shape { blocks, heads, block_size, key_dim, value_dim }, order)?
            .with_layout([Layout::Plain, Layout::Vec, Layout::Amx][layout as usize - 201])
    }
}

/// A `kvpack_request`.
#[repr(C)]
pub struct CRequest(usize, u32, [List; 2], [usize; 3], List);

#[repr(C)]
struct List(*const i64, usize);

impl CRequest {
    /// The destination's ids, the source's blocks and the source's slots, and whether those ids are slots.
    ///
    /// # Safety
    ///
    /// Each list must have its length.
    pub unsafe fn lists(&self) -> ([&[i64]; 3], bool) {
        let Self(_, kind, [ids, blocks], _, slots) = self;
        // SAFETY: the caller's promise.
        let lists = [ids, blocks, slots].map(|list| unsafe {
            list.0.as_ref().map_or(&[][..], |_| slice::from_raw_parts(list.0, list.1))
        });
        (lists, matches!(kind, 703 | 706))
    }
}

/// It is *valid* if each side has its `layers` one after another, in memory that nothing else uses, and the sides are
/// one or lie apart. The destination takes the source's last heads.
#[repr(C)]
pub struct Spec {
    formats: [*const CFormat; 2],
    pub memory: [*mut u8; 2],
    pub layer_bytes: [usize; 2],
    pub layers: usize,
    pub rotates: usize,
    /// `[layers, 2, heads]`, which are all alike unless `by_head`.
    pub scales: *const f32,
    plans: usize,
    by_head: usize,
    c_plans: *const Handle,
    /// These are libkvpack's, so that the C entrant runs the library that C programs link.
    job_new: unsafe extern "C" fn(&CRequest, &mut Handle) -> u32,
    job_add: unsafe extern "C" fn(Handle, Handle, CBuffer, CBuffer) -> u32,
    job_add_in_place: unsafe extern "C" fn(Handle, Handle, CBuffer) -> u32,
    job_finish: unsafe extern "C" fn(Handle) -> u32,
}

type Handle = *mut c_void;

#[repr(C)]
struct CBuffer(*mut u8, usize, *mut u8, usize);

impl Spec {
    pub fn layer(&self, index: usize) -> [*mut [u8]; 2] {
        [0, 1].map(|side| {
            let bytes = self.layer_bytes[side];
            slice_from_raw_parts_mut(self.memory[side].wrapping_add(index * bytes), bytes)
        })
    }
}

/// What an engine would make once, as it starts.
pub struct Prepared {
    plans: Vec<Plan>,
    pub tables: Tables,
}

/// # Safety
///
/// The spec must be valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn prepare(spec: &Spec) -> Box<Prepared> {
    // A vLLM worker holds this permission too.
    let _ = Backend::Amx.enable();
    // SAFETY: the caller's promise.
    let [from, to] =
        spec.formats.map(|format| unsafe { &*format }.format().expect("kvpack takes this shape"));
    let heads = from.shape().heads;
    // SAFETY: likewise.
    let scales = unsafe { slice::from_raw_parts(spec.scales, spec.plans * 2 * heads) };
    let plans = scales.chunks(2 * heads).map(|scales| {
        let plan = Plan::builder(from, to).heads(heads - to.shape().heads..heads, 0);
        let quantize = |head| Cast::Quantize { key_scale: scales[head], value_scale: scales[heads + head] };
        let dequantize =
            |head| Cast::Dequantize { key_scale: scales[head], value_scale: scales[heads + head] };
        match (from.dtype(), to.dtype()) {
            (_, DType::F8E4M3) if spec.by_head != 0 => plan.cast_by_head((0..heads).map(quantize)),
            (_, DType::F8E4M3) => plan.cast(quantize(0)),
            (DType::F8E4M3, _) => plan.cast_by_head((0..heads).map(dequantize)),
            (DType::F16, _) => plan.cast(Cast::Round),
            _ if spec.rotates != 0 => plan.rotary(Rotary::ToInterleaved, None),
            _ => plan,
        }
        .build()
        .expect("the formats suit each other")
    });
    Box::new(Prepared { plans: plans.collect(), tables: Tables::new([from, to], spec) })
}

#[unsafe(no_mangle)]
pub extern "C" fn release(_: Box<Prepared>) {}

/// # Safety
///
/// The spec and the request must be valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn through_rust(spec: &Spec, prepared: &Prepared, request: &CRequest) {
    // SAFETY: the caller's promise.
    let mut job = Job::new(match unsafe { request.lists() } {
        ([ids, [], []], false) => Request::blocks(ids),
        ([ids, [], []], true) => Request::slots(ids),
        ([ids, blocks, []], _) => Request::mapped(blocks, ids),
        ([ids, _, slots], false) => Request::between(Tokens::slots(slots), Tokens::blocks(ids)),
        ([ids, _, slots], true) => Request::between(Tokens::slots(slots), Tokens::slots(ids)),
    });
    for (index, plan) in (0..spec.layers).zip(prepared.plans.iter().cycle()) {
        let [from, to] = spec.layer(index);
        // SAFETY: the caller's promise.
        let added = unsafe {
            match spec.memory[0] == spec.memory[1] {
                true => job.add_in_place(plan, BufferMut::from_raw(to, None)),
                false => job.add(plan, Buffer::from_raw(from, None), BufferMut::from_raw(to, None)),
            }
        };
        added.expect("the plan suits the layer");
    }
    job.run();
}

/// # Safety
///
/// The spec and the request must be valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn through_c(spec: &Spec, _: &Prepared, request: &CRequest) {
    let mut job = null_mut();
    // SAFETY: the caller's promise.
    unsafe {
        assert_eq!((spec.job_new)(request, &mut job), 0);
        let plans = slice::from_raw_parts(spec.c_plans, spec.plans);
        for (index, &plan) in (0..spec.layers).zip(plans.iter().cycle()) {
            let [from, to] = spec.layer(index).map(|layer| CBuffer(layer.cast(), layer.len(), null_mut(), 0));
            match from.0 == to.0 {
                true => (spec.job_add_in_place)(job, plan, to),
                false => (spec.job_add)(job, plan, from, to),
            };
        }
        // It also returns any error from adding a layer.
        assert_eq!((spec.job_finish)(job), 0);
    }
}
