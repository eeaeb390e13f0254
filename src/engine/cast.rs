//! What a plan does to the elements that it moves, and the kernels for that.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use half::{bf16, f16};

use crate::arch::{Kernels, Quantizer, Rows, RowsKernelWith, Table, Traffic};
use crate::format::{DType, Fp8, Half, Rotary, power_of_two};
use crate::tuning::SHARED_TABLES;
use crate::{Error, Result};

/// The default moves bits as they are, which takes elements of one size.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transform {
    /// Those of the keys and the values: none without a cast, one for all the source's heads, or one for each.
    pub scales: Vec<[f32; 2]>,
    /// With how many of a key's channels it reorders: an even number within the key and the limit.
    pub rotary: Option<(Rotary, usize)>,
}

impl Transform {
    pub fn casts(&self) -> bool {
        !self.scales.is_empty()
    }

    pub fn only_moves(&self) -> bool {
        !self.casts() && self.rotary.is_none()
    }

    pub(super) fn changes(&self, half: Half) -> bool {
        self.casts() || self.rotary(half).is_some()
    }

    /// `None` without a cast.
    pub(super) fn scale(&self, half: Half, head: usize) -> Option<f32> {
        self.casts().then(|| *of_head(&self.scales, half, head))
    }

    pub(super) fn rotary(&self, half: Half) -> Option<(Rotary, usize)> {
        self.rotary.filter(|_| half == Half::Keys)
    }
}

/// Casts rows. It has an operand for each of the transform's scales.
#[derive(Clone, Debug)]
pub(super) enum Caster {
    Computed(RowsKernelWith<Quantizer>, Arc<Vec<[Quantizer; 2]>>),
    LookedUp(RowsKernelWith<Table>, Arc<Tables>),
}

#[derive(Debug)]
pub(super) struct Tables {
    types: [DType; 2],
    scales: Vec<[f32; 2]>,
    by_head: Vec<[Table; 2]>,
}

impl Tables {
    /// Filling them takes longer than casting a short chunk, and each length of chunk has a plan of its own. So a plan
    /// shares those of any other that this thread has built, while that lives.
    fn of(types @ [from, to]: [DType; 2], transform: &Transform) -> Result<Arc<Self>> {
        thread_local! {
            static BUILT: RefCell<Vec<Weak<Tables>>> = const { RefCell::new(Vec::new()) };
        }
        let is_alike = |known: &Arc<Self>| known.types == types && known.scales == transform.scales;
        let known = BUILT.try_with(|built| built.borrow().iter().filter_map(Weak::upgrade).find(is_alike));
        if let Ok(Some(known)) = known {
            return Ok(known);
        }
        let table = |scale| Table::new(from, to, |code| cast(code.into(), from, to, scale));
        let (scales, by_head) = (operands(transform, |scale| scale)?, operands(transform, table)?);
        let tables = Arc::new(Self { types, scales, by_head });
        // This fails only while the thread is ending.
        let _ = BUILT.try_with(|built| {
            let mut built = built.borrow_mut();
            built.retain(|each| each.strong_count() > 0);
            if built.len() < SHARED_TABLES {
                built.push(Arc::downgrade(&tables));
            }
        });
        Ok(tables)
    }
}

impl Caster {
    /// `None` without a cast.
    pub fn new(kernels: &Kernels, from: DType, to: DType, transform: &Transform) -> Result<Option<Self>> {
        Ok(Some(match from.size() {
            _ if !transform.casts() => return Ok(None),
            1 if from != DType::I8 || to.size() == 1 => Self::LookedUp(
                kernels.look_up[to.size().ilog2() as usize],
                Tables::of([from, to], transform)?,
            ),
            _ => Self::Computed(
                (kernels.cast)(from, to),
                Arc::new(operands(transform, |scale| Quantizer::new(to, scale))?),
            ),
        }))
    }

    /// # Safety
    ///
    /// Its kernels must be able to run, and the rows must be valid for its types.
    pub unsafe fn run(&self, half: Half, head: usize, rows: &Rows, traffic: &mut Traffic) {
        // SAFETY: the caller vouches for both.
        unsafe {
            match self {
                Self::Computed(kernel, quantizers) => kernel(rows, of_head(quantizers, half, head), traffic),
                Self::LookedUp(kernel, tables) => kernel(rows, of_head(&tables.by_head, half, head), traffic),
            }
        }
    }
}

fn operands<T>(transform: &Transform, of_scale: impl Fn(f32) -> T) -> Result<Vec<[T; 2]>> {
    let (mut all, heads) = (Vec::new(), transform.scales.len());
    let bytes = heads.saturating_mul(size_of::<[T; 2]>());
    all.try_reserve_exact(heads)
        .map_err(|_| Error::OutOfMemory { bytes, purpose: "the casts of each head" })?;
    all.extend(transform.scales.iter().map(|scales| scales.map(&of_scale)));
    Ok(all)
}

/// An entry of a list that has one for all heads, or one for each.
fn of_head<T>(entries: &[[T; 2]], half: Half, head: usize) -> &T {
    &entries.get(head).unwrap_or(&entries[0])[half]
}

/// The definition of every cast, for one element. An 8-bit source is multiplied by `scale`. A wider one is divided by
/// it, if the result has 8 bits.
pub(super) fn cast(bits: u32, from: DType, to: DType, scale: f32) -> u32 {
    let value = match (from, from.fp8()) {
        _ if from == to && scale == 1.0 => return bits,
        (_, Some(fp8)) => dequantize(bits as u8, fp8, scale),
        (DType::I8, _) => f32::from(bits as i8) * scale,
        (DType::F16, _) => f16::from_bits(bits as u16).to_f32_const(),
        (DType::Bf16, _) => f32::from_bits(bits << 16),
        _ => f32::from_bits(bits),
    };
    let value = if from.size() > 1 && to.size() == 1 { value * scale.recip() } else { value };
    match (to, to.fp8()) {
        (_, Some(fp8)) if value.is_nan() && from.size() == 1 => {
            bits & u32::from(Fp8::SIGN) | u32::from(fp8.nan_code)
        }
        (_, Some(fp8)) => quantize(value, fp8).into(),
        (DType::I8, _) if value.is_nan() => 127,
        (DType::I8, _) => (value.round_ties_even() as i8).cast_unsigned().into(),
        (DType::F16, _) => f16::from_f32_const(value).to_bits().into(),
        (DType::Bf16, _) => bf16::from_f32_const(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// The product of two positive numbers. A plan keeps it, so it must not depend on whether the thread that builds the
/// plan flushes denormals to zero.
fn product(a: f32, b: f32) -> f32 {
    let exact = f64::from(a) * f64::from(b);
    // A denormal's bits count its steps of 2^-149.
    let steps = exact * 2f64.powi(149);
    if exact < f32::MIN_POSITIVE.into() {
        f32::from_bits(steps.round_ties_even() as u32)
    } else {
        exact as f32
    }
}

fn dequantize(code: u8, fp8: Fp8, scale: f32) -> f32 {
    let value = fp8.value(code);
    if value.is_finite() { product(value.abs(), scale).copysign(value) } else { value }
}

fn quantize(value: f32, fp8: Fp8) -> u8 {
    let largest = fp8.value(fp8.largest_code);
    let value = if value.is_nan() { largest } else { value.clamp(-largest, largest) };
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).max(fp8.least_exponent);
    let steps = (value.abs() / power_of_two(exponent - fp8.mantissa_bits)).round_ties_even() as i32;
    // Codes count steps upwards from zero, so rounding up to a power of two carries into the exponent.
    let code = (((exponent - fp8.least_exponent) << fp8.mantissa_bits) + steps) as u8;
    let has_sign = value.is_sign_negative() && (code > 0 || fp8.has_negative_zero());
    if has_sign { code | Fp8::SIGN } else { code }
}
