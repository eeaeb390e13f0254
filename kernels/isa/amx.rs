//! AVX-512 as C spells it, for the `amx` backend.

use super::{Isa, avx512};

pub const ISA: Isa = Isa {
    name: "amx",
    load,
    store: |address, vector| format!("_mm512_storeu_si512({address}, {vector})"),
    stream: None,
    ..avx512::ISA
};

fn load(addresses: &[String]) -> String {
    let (bits, insert) = match addresses {
        [whole] => return format!("_mm512_loadu_si512({whole})"),
        [_, _] => (256, "_mm512_inserti64x4"),
        _ => (128, "_mm512_inserti32x4"),
    };
    let prefix = if bits == 256 { "_mm256" } else { "_mm" };
    let load = |lane: usize| format!("{prefix}_loadu_si{bits}((const void *)({}))", addresses[lane]);
    let first = format!("_mm512_castsi{bits}_si512({})", load(0));
    (1..addresses.len()).fold(first, |vector, lane| format!("{insert}({vector}, {}, {lane})", load(lane)))
}
