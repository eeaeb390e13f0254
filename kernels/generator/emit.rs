//! Writing programs as Rust, and as C.

use super::program::{Address, Program, Step};
use super::{Isa, Store};

/// One pointer reaches this many rows, with the stride and its triple in two more registers.
const ANCHOR_SPACING: usize = 4;

/// A `Patch` for each program and its variant that streams, and `SHUFFLES`, which lists them. The includer supplies
/// `shuffle`.
pub fn rust_module(isa: &Isa, programs: &[(Program, Option<Program>)]) -> String {
    let (mut patches, mut entries) = (String::new(), String::new());
    for (cached, streaming) in programs {
        let name = cached.spec.name();
        let stream =
            streaming.as_ref().map_or("None".to_owned(), |_| format!("Some(shuffle::<{name}, true>)"));
        patches += &patch(isa, cached, streaming.as_ref());
        entries += &format!("    Shuffle::of::<{name}>(shuffle::<{name}, false>, {stream}),\n");
    }
    format!("{patches}pub const SHUFFLES: &[Shuffle] = &[\n{entries}];\n")
}

/// An inline function from one start and stride to another.
pub fn c_function(isa: &Isa, program: &Program) -> String {
    let at =
        |grid: &str, &(strides, bytes): &Address| format!("{grid} + {strides} * {grid}_stride + {bytes}");
    let lines = statements(isa, &program.steps, "__m512i", at, isa.store);
    let body: String = lines.map(|line| format!("    {line};\n")).collect();
    let parameters = "const char *from, size_t from_stride, char *to, size_t to_stride";
    format!("INLINE void {}({parameters}) {{\n{body}}}\n\n", program.spec.name())
}

fn patch(isa: &Isa, program: &Program, streaming: Option<&Program>) -> String {
    let Program { spec, tokens, channels, steps } = program;
    let at = |grid: &str, &(strides, bytes): &Address| {
        format!("{grid}{}.at({}, {bytes})", strides / ANCHOR_SPACING, strides % ANCHOR_SPACING)
    };
    let lines = |steps, store, indent: usize| -> String {
        statements(isa, steps, "let", at, store).map(|line| format!("{:indent$}{line};\n", "")).collect()
    };
    let mut body: String = anchors(steps).map(|line| format!("            {line};\n")).collect();
    if let Some((streaming, stream)) = streaming.zip(isa.stream) {
        let lines = lines(&streaming.steps, stream, 16);
        body += &format!("            if STREAM {{\n{lines}                return;\n            }}\n");
    }
    body += &lines(steps, isa.store, 12);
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
    store: Store,
) -> impl Iterator<Item = String> {
    let vector = |index: &usize| format!("v{index}");
    steps.iter().enumerate().map(move |(index, step)| {
        let value = match step {
            Step::Load(fragments) => {
                (isa.load)(&Vec::from_iter(fragments.iter().map(|each| at("from", each))))
            }
            Step::Zip { bytes, high, a, b } => (isa.zip)(*bytes, *high, &vector(a), &vector(b)),
            Step::Pick { lanes, a, b } => (isa.pick)(lanes, &vector(a), &vector(b)),
            Step::Store(address, input) => return store(&at("to", address), &vector(input)),
        };
        format!("{declare} v{index} = {value}")
    })
}
