//! Every cast, over every 8-bit and 16-bit input and the f32 inputs around each rounding boundary.

use kvpack::DType::{Bf16, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F16, F32, I8};
use kvpack::{Backend, Cast, DType, Layout, Order, Shape};
use kvpack_model::{Cache, Case, FP8, Form, NARROW, Target, Values, WIDE, convert};

use crate::{Tests, named};

pub const TESTS: Tests<fn(Backend)> =
    named![rounding_all_inputs, quantising_all_inputs, from_f32, from_one_byte];
pub const ORACLE_TESTS: Tests<fn()> = named![the_oracle_gives_known_codes];

const INPUTS: usize = 1 << 16;

/// Rows that fill batches of vectors, rows of single vectors, and rows too short for any.
const ROW_LENGTHS: [usize; 3] = [128, 16, 2];

/// A cast whose keys and whose values both count through all the inputs `rounds` times.
fn counting(from: DType, to: DType, cast: Cast, dim: usize, rounds: usize) -> Case {
    let shape = Shape {
        blocks: rounds * INPUTS / (64 * dim),
        heads: 1,
        block_size: 64,
        key_dim: dim,
        value_dim: dim,
    };
    let source = Cache { form: Form::Separate(Order::HeadMajor), ..Cache::fused(from, shape) };
    let case = Case::new(source, Cache { dtype: to, ..source }, Target::Blocks((0..shape.blocks).collect()));
    Case { cast: Some(cast), values: Values::Counting, ..case }
}

fn rounding_all_inputs(backend: Backend) {
    for (from, to) in [(F16, Bf16), (Bf16, F16), (F16, F32), (Bf16, F32)] {
        for dim in ROW_LENGTHS {
            counting(from, to, Cast::Round, dim, 1).assert_right(backend);
        }
        let mut packing = counting(from, to, Cast::Round, 128, 1);
        packing.destination.layout = if to == F32 { Layout::Vec } else { Layout::Amx };
        Case { in_place: to != F32, ..packing }.assert_right(backend);
    }
}

fn quantising_all_inputs(backend: Backend) {
    for (from, to) in NARROW.into_iter().flat_map(|to| [(F16, to), (Bf16, to)]) {
        for dim in ROW_LENGTHS {
            counting(from, to, Cast::Quantize { key_scale: 1.0, value_scale: 0.0213 }, dim, 1)
                .assert_right(backend);
        }
        // The keys' scale lifts bf16 denormals into fp8's range.
        let extreme = Cast::Quantize { key_scale: f32::MIN_POSITIVE, value_scale: 3.0 };
        let mut packing = counting(from, to, extreme, 128, 1);
        packing.destination.layout = Layout::AmxFp8;
        packing.assert_right(backend);
    }
}

fn from_f32(backend: Backend) {
    let rounds = if backend.is_emulated() { 3 } else { Values::F32_BOTTOMS.len() };
    let quantize = Cast::Quantize { key_scale: 1.0, value_scale: 0.37 };
    for (to, cast) in
        [(F16, Cast::Round), (Bf16, Cast::Round)].into_iter().chain(NARROW.map(|to| (to, quantize)))
    {
        for dim in ROW_LENGTHS {
            counting(F32, to, cast, dim, rounds).assert_right(backend);
        }
    }
}

fn from_one_byte(backend: Backend) {
    // Results that are exact, rounded, denormal and too large.
    let scales = [(1.0, 0.0213), (0.5, 1.5), (f32::MIN_POSITIVE, 3e-6), (417.3, 8e37)];
    for (from, to) in
        NARROW.into_iter().flat_map(|from| WIDE.into_iter().chain(NARROW).map(move |to| (from, to)))
    {
        let scaled = scales.map(|(key_scale, value_scale)| match to.size() {
            1 => Cast::Rescale { key_scale, value_scale },
            _ => Cast::Dequantize { key_scale, value_scale },
        });
        let casts = [Cast::Round].into_iter().chain(scaled);
        // Whole vectors, a last one that steps back, and rows too short for any.
        for (cast, dim) in casts.flat_map(|cast| [128, 72, 15].map(|dim| (cast, dim))) {
            let shape = Shape::unpaged(256usize.div_ceil(dim), 1, dim);
            let source = Cache { form: Form::Separate(Order::HeadMajor), ..Cache::fused(from, shape) };
            let case = Case::new(source, Cache { dtype: to, ..source }, Target::Blocks(vec![0]));
            let case = Case { cast: Some(cast), values: Values::Counting, ..case };
            case.assert_right(backend);
            Case { in_place: to.size() == 1, ..case }.assert_right(backend);
        }
    }
}

fn the_oracle_gives_known_codes() {
    for (value, e4m3, e5m2) in [
        (0.0, 0x00, 0x00),
        (-0.0, 0x80, 0x80),
        (1.0, 0x38, 0x3c),
        // Ties go to the even code.
        (1.0625, 0x38, 0x3c),
        (1.1875, 0x3a, 0x3d),
        (1.125, 0x39, 0x3c),
        (1.375, 0x3b, 0x3e),
        // The least denormals, and half of each.
        (1.0 / 512.0, 0x01, 0x18),
        (1.0 / 1024.0, 0x00, 0x14),
        (1.0 / 65536.0, 0x00, 0x01),
        (-1.0 / 131072.0, 0x80, 0x80),
        (448.0, 0x7e, 0x5f),
        (57344.0, 0x7e, 0x7b),
        (f32::NEG_INFINITY, 0xfe, 0xfb),
        (-f32::NAN, 0x7e, 0x7b),
    ] {
        let codes = [F8E4M3, F8E5M2].map(|to| convert(f32::to_bits(value), F32, to, 1.0));
        assert_eq!(codes, [e4m3, e5m2], "{value}");
    }
    assert_eq!(convert(8f32.to_bits(), F32, F8E4M3, 8.0), 0x38);
    for (value, codes) in
        [(1.0, [0x40, 0x40]), (-0.0, [0, 0]), (-240.0, [0xff, 0xe0]), (f32::NAN, [0x7f, 0x7f])]
    {
        assert_eq!(
            [F8E4M3Fnuz, F8E5M2Fnuz].map(|to| convert(f32::to_bits(value), F32, to, 1.0)),
            codes,
            "{value}"
        );
    }
    for (value, whole) in [(0.5, 0), (1.5, 2), (-2.5, -2), (127.5, 127), (-128.6, -128), (f32::NAN, 127)] {
        assert_eq!(convert(f32::to_bits(value), F32, I8, 1.0) as i8, whole, "{value}");
    }
    assert_eq!([100, 0xfd].map(|code| f32::from_bits(convert(code, I8, F32, 0.5))), [50.0, -1.5]);
    // 448 and 256 become 224 and 128.
    assert_eq!([0x7e, 0x78].map(|code| convert(code, F8E4M3, F8E4M3Fnuz, 0.5)), [0x7e, 0x78]);
    let widened = |code| FP8.map(|from| f32::from_bits(convert(code, from, F32, 1.0)).to_string());
    assert_eq!(widened(0x40), ["2", "2", "1", "1"]);
    assert_eq!(widened(0x80), ["-0", "-0", "NaN", "NaN"]);
    assert_eq!(widened(0x7c), ["384", "inf", "192", "32768"]);
    assert_eq!(widened(0xff), ["NaN", "NaN", "-240", "-57344"]);
}
