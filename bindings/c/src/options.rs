//! The options of a plan.

use std::ffi::c_char;

use kvpack::{Cast, PlanBuilder, Rotary, Stores};

use crate::arguments::{constant, growable, list, optional, refuse_if};
use crate::backend;
use crate::status::Result;
use {kvpack_cast::*, kvpack_rotary::*, kvpack_stores::*};

/// Permission to change the element type, and how.
#[repr(C)]
pub enum kvpack_cast {
    /// Move bits, and compute nothing.
    KVPACK_CAST_NONE = 0,
    /// Between f16, bf16 and f32, or from 8 bits to any number, rounding to nearest even. 8-bit results saturate.
    KVPACK_CAST_ROUND = 501,
    /// From f16, bf16 or f32 to fp8 or int8: multiply by 1 / scale, saturate, and round to nearest even.
    KVPACK_CAST_QUANTIZE = 502,
    /// From fp8 or int8 to f16, bf16 or f32: multiply by the scale, and round to nearest even.
    KVPACK_CAST_DEQUANTIZE = 503,
    /// From 8 bits to 8 bits: multiply by the scale, saturate, and round to nearest even.
    KVPACK_CAST_RESCALE = 504,
}

/// A reordering of each key's rotary channels. Of n, pair i is at i and n / 2 + i in halves, and at 2 * i and
/// 2 * i + 1 when interleaved.
#[repr(C)]
pub enum kvpack_rotary {
    /// Leave them as they are.
    KVPACK_ROTARY_NONE = 0,
    /// From halves to interleaved pairs.
    KVPACK_ROTARY_TO_INTERLEAVED = 801,
    /// From interleaved pairs to halves.
    KVPACK_ROTARY_TO_HALVES = 802,
}

const ROTARIES: &[(u32, Option<Rotary>)] = &[
    (KVPACK_ROTARY_NONE as u32, None),
    (KVPACK_ROTARY_TO_INTERLEAVED as u32, Some(Rotary::ToInterleaved)),
    (KVPACK_ROTARY_TO_HALVES as u32, Some(Rotary::ToHalves)),
];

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
    /// With a cast that has scales, that of the keys, and of a latent cache.
    pub key_scale: f32,
    /// Likewise, the scale of the values.
    pub value_scale: f32,
    /// A KVPACK_STORES_* constant.
    pub stores: u32,
    /// If not NULL, the name of a backend to force.
    pub backend: *const c_char,
    /// If not NULL, a scale for each of the source's heads, in place of `key_scale`.
    pub key_scales: *const f32,
    /// If not NULL, the same in place of `value_scale`.
    pub value_scales: *const f32,
    /// The length of each of those that is not NULL.
    pub scale_count: usize,
    /// A KVPACK_ROTARY_* constant.
    pub rotary: u32,
    /// How many of a key's first channels rotate; 0 for all.
    pub rotary_dim: usize,
}

impl kvpack_options {
    /// # Safety
    ///
    /// `options` must be null, or point to as many bytes as its `struct_size` says.
    pub(crate) unsafe fn read(options: *const Self) -> Result<Self> {
        // SAFETY: the caller passes on C's pointer, and the fields are numbers and pointers.
        unsafe { growable(options, "options") }
    }

    /// # Safety
    ///
    /// Each pointer in the options must be null, or point to what the header says.
    pub(crate) unsafe fn apply(&self, mut builder: PlanBuilder) -> Result<PlanBuilder> {
        // SAFETY: C promises that the pointers in its struct are valid.
        match unsafe { optional(self.source_heads, "options->source_heads") }? {
            Some(heads) => builder = builder.heads(heads.start..heads.end, self.destination_head),
            None => refuse_if(self.destination_head != 0, "options->destination_head needs source_heads")?,
        }
        // SAFETY: as above.
        builder = unsafe { self.apply_cast(builder) }?;
        match constant(self.rotary, ROTARIES, "options->rotary", "KVPACK_ROTARY")? {
            Some(rotary) => {
                builder = builder.rotary(rotary, (self.rotary_dim > 0).then_some(self.rotary_dim))
            }
            None => refuse_if(self.rotary_dim != 0, "options->rotary_dim needs rotary")?,
        }
        if !self.backend.is_null() {
            // SAFETY: as above.
            builder = builder.backend(unsafe { backend::named(self.backend) }?);
        }
        Ok(builder.stores(constant(self.stores, STORES, "options->stores", "KVPACK_STORES")?))
    }

    /// # Safety
    ///
    /// As for [`apply`](Self::apply).
    unsafe fn apply_cast(&self, builder: PlanBuilder) -> Result<PlanBuilder> {
        let by_head = |scales: *const f32, alike: f32, name: &str| {
            refuse_if(
                !scales.is_null() && alike != 0.0,
                "give a scale for all heads or one for each, not both",
            )?;
            // SAFETY: C promises that a list which is not null has this length.
            (!scales.is_null()).then(|| unsafe { list(scales, self.scale_count, name) }).transpose()
        };
        let keys = by_head(self.key_scales, self.key_scale, "options->key_scales")?;
        let values = by_head(self.value_scales, self.value_scale, "options->value_scales")?;
        let has_lists = keys.or(values).is_some();
        refuse_if(
            !has_lists && self.scale_count != 0,
            "options->scale_count needs key_scales or value_scales",
        )?;

        let cast = |key_scale, value_scale| {
            let casts = [
                (KVPACK_CAST_NONE as u32, None),
                (KVPACK_CAST_ROUND as u32, Some(Cast::Round)),
                (KVPACK_CAST_QUANTIZE as u32, Some(Cast::Quantize { key_scale, value_scale })),
                (KVPACK_CAST_DEQUANTIZE as u32, Some(Cast::Dequantize { key_scale, value_scale })),
                (KVPACK_CAST_RESCALE as u32, Some(Cast::Rescale { key_scale, value_scale })),
            ];
            constant(self.cast, &casts, "options->cast", "KVPACK_CAST")
        };
        let alike = cast(self.key_scale, self.value_scale)?;
        let has_scales = has_lists || [self.key_scale, self.value_scale] != [0.0; 2];
        let rule = "the options' scales apply only to KVPACK_CAST_QUANTIZE, _DEQUANTIZE and _RESCALE";
        refuse_if(has_scales && matches!(alike, None | Some(Cast::Round)), rule)?;
        let of_head = |head: usize| {
            cast(
                keys.map_or(self.key_scale, |keys| keys[head]),
                values.map_or(self.value_scale, |values| values[head]),
            )
        };
        Ok(match alike {
            _ if has_lists => {
                builder.cast_by_head((0..self.scale_count).filter_map(|head| of_head(head).ok()?))
            }
            Some(cast) => builder.cast(cast),
            None => builder,
        })
    }
}
