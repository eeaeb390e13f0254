//! Writing programs as Rust, and as C.

use super::program::{Address, Program, Step};
use super::{Isa, Store};

/// One pointer reaches this many rows, with the stride and its triple in two more registers.
const ANCHOR_SPACING: usize = 4;

/// A `Patch` for each program, and `SHUFFLES`, which lists them. The includer supplies `shuffle`.
pub fn rust_module(isa: &Isa, programs: &[Program]) -> String {
    let patches: String = programs.iter().map(|program| patch(isa, program)).collect();
    let streaming = |program: &Program| match program.spec.stream(isa) {
        Some(_) => format!(", Some(shuffle::<{}, true>)", program.spec.name()),
        None => ", None".to_owned(),
    };
    let entries: String = programs
        .iter()
        .map(|program| {
            format!(
                "    Shuffle::of::<{0}>(shuffle::<{0}, false>{1}),\n",
                program.spec.name(),
                streaming(program)
            )
        })
        .collect();
    format!("{patches}pub const SHUFFLES: &[Shuffle] = &[\n{entries}];\n")
}

/// An inline function from one start and stride to another.
pub fn c_function(isa: &Isa, program: &Program) -> String {
    let at =
        |grid: &str, &(strides, bytes): &Address| format!("{grid} + {strides} * {grid}_stride + {bytes}");
    let lines = statements(isa, &program.steps, "__m512i", at, None);
    let body: String = lines.map(|line| format!("    {line};\n")).collect();
    let parameters = "const char *from, size_t from_stride, char *to, size_t to_stride";
    format!("INLINE void {}({parameters}) {{\n{body}}}\n\n", program.spec.name())
}

fn patch(isa: &Isa, program: &Program) -> String {
    let Program { spec, tokens, channels, steps } = program;
    let at = |grid: &str, &(strides, bytes): &Address| {
        format!("{grid}{}.at({}, {bytes})", strides / ANCHOR_SPACING, strides % ANCHOR_SPACING)
    };
    let lines = anchors(steps).chain(statements(isa, steps, "let", at, spec.stream(isa)));
    let body: String = lines.map(|line| format!("            {line};\n")).collect();
    format!(
        "pub struct {name};

impl Patch for {name} {{
    const PATTERN: Pattern = Pattern {{ columns: Axis::{columns:?}, width: {width:?}, group: {group} }};
    const DIRECTION: Direction = Direction::{direction:?};
    const SIZE: usize = {size};
    const TOKENS: usize = {tokens};
    const CHANNELS: usize = {channels};

    #[inline(always)]
    unsafe fn apply<const STREAM: bool>(from0: Grid, to0: Grid) {{
        // SAFETY: the caller vouches for the CPU and the patch, and the generator checked each access against it.
        unsafe {{
{body}        }}
    }}
}}

",
        name = program.spec.name(),
        columns = spec.pattern.columns,
        width = spec.pattern.width,
        group = spec.pattern.group,
        direction = spec.direction,
        size = spec.size,
    )
}

/// Declares the grids `from1`, `from2` and so on, and likewise for `to`.
fn anchors(steps: &[Step]) -> impl Iterator<Item = String> {
    let (mut loaded, mut stored) = (0, 0);
    for step in steps {
        match step {
            Step::Load(fragments) => {
                loaded = fragments.iter().fold(loaded, |most, &(strides, _)| most.max(strides))
            }
            Step::Store((strides, _), _) => stored = stored.max(*strides),
            _ => {}
        }
    }
    [("from", loaded), ("to", stored)].into_iter().flat_map(|(grid, most)| {
        (0..most / ANCHOR_SPACING)
            .map(move |n| format!("let {grid}{} = {grid}{n}.anchor({ANCHOR_SPACING})", n + 1))
    })
}

/// One for each step. `declare` starts the declaration of a vector, and `at` spells an address.
fn statements(
    isa: &Isa,
    steps: &[Step],
    declare: &str,
    at: impl Fn(&str, &Address) -> String,
    stream: Option<Store>,
) -> impl Iterator<Item = String> {
    let vector = |index: &usize| format!("v{index}");
    steps.iter().enumerate().map(move |(index, step)| {
        let value = match step {
            Step::Load(fragments) => {
                (isa.load)(&Vec::from_iter(fragments.iter().map(|each| at("from", each))))
            }
            Step::Zip { bytes, high, a, b } => (isa.zip)(*bytes, *high, &vector(a), &vector(b)),
            Step::Pick { lanes, a, b } => (isa.pick)(lanes, &vector(a), &vector(b)),
            Step::Store(address, input) => {
                let (address, vector) = (at("to", address), vector(input));
                let store = (isa.store)(&address, &vector);
                let Some(stream) = stream else { return store };
                return format!("if STREAM {{ {} }} else {{ {store} }}", stream(&address, &vector));
            }
        };
        format!("{declare} v{index} = {value}")
    })
}
