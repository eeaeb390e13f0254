//! The library's errors in Python's words: its keywords, and the dtypes of torch and NumPy.

use kvpack::{DType, Error};

use crate::dtype::{SUPPORTED, is_bits, name, python_name};

pub fn of(error: &Error) -> String {
    let remedy = match *error {
        Error::InvalidCast { from, to, .. } => return invalid_cast(from, to),
        Error::LayoutElement { layout, dtype, sizes, .. } => {
            return format!("the {layout} layout cannot hold {}: it takes elements of {sizes}", name(dtype));
        }
        Error::InvalidModelType { model, .. } => {
            return format!("model_dtype is {}: a model computes in {WIDE}", name(model));
        }
        Error::NotPlainAndPacked { layout, .. } => {
            return format!("pack and unpack take a packed layout, such as \"vec\", not layout=\"{layout}\"");
        }
        Error::BlockCountMismatch { sources, destinations, expected, .. } => {
            return format!(
                "{sources} source blocks fill {expected} destination blocks, but {destinations} are listed in \
                 destination_blocks (give num_tokens if the last block is partial)"
            );
        }
        Error::UnknownName { kind: "element type", ref name, .. } => {
            return format!("unknown element type {name:?}: {SUPPORTED}");
        }
        Error::ShapeMismatch { dimension, from, to, .. } if dimension.contains("head") => {
            return format!(
                "the source has {from} heads but the destination has {to}: choose which to move with {HEADS}"
            );
        }
        Error::HeadsOutOfRange { .. } => &format!("choose them with {HEADS}"),
        Error::InvalidScale { half, .. } => {
            &format!("see {half}_scale in cast=kvpack.Quantize(...) or Dequantize(...)")
        }
        Error::InvalidRotary { .. } => "see rotary_dim",
        Error::BlockOutOfRange { side, block, .. } if block.cast_signed() < 0 => {
            let list = if side == "destination" { "destination_blocks" } else { "blocks" };
            return format!("{list}: {error}; see num_tokens and null_block");
        }
        Error::NotInPlace { .. } => "the source and the destination start at the same address",
        Error::DuplicateDestination { .. } => "see destination_blocks",
        Error::UnmappedBlocks { .. } => "give destination_blocks",
        Error::TooManyTokens { .. } => "see num_tokens, or the length of slots",
        Error::AmbiguousTokens { .. } => {
            "if it is a null block, give null_block; otherwise list each block once, or leave num_tokens out"
        }
        Error::AmbiguousNullBlock { .. } => "give null_block=(source's, destination's), with None for none",
        Error::TokensWithSlots { .. } => "give slots or num_tokens, not both",
        Error::BackendUnavailable { reason, .. } if reason.contains("has not asked") => {
            "call kvpack.enable_backend(\"amx\") first"
        }
        Error::BackendUnavailable { .. } => "see kvpack.backends()",
        Error::Overflow { what, .. } => {
            return format!("{what} overflows: it must be at most sys.maxsize bytes");
        }
        _ => return error.to_string(),
    };
    format!("{error}; {remedy}")
}

/// Why `reshape_and_cache` has no plan. It has none of the keywords that [`of`] advises.
pub fn of_reshape_and_cache(error: &Error) -> String {
    match *error {
        Error::InvalidCast { from, to, .. } => format!(
            "cannot convert {from} to {to} ({} to {}): key and value must have the caches' dtype or, with an fp8 \
             kv_cache_dtype, be {WIDE}",
            python_name(from),
            python_name(to)
        ),
        Error::InvalidScale { half, .. } => format!("{error}; see {}_scale", &half[..1]),
        Error::ShapeMismatch { dimension, from, to, .. } if dimension.contains("head") => {
            format!("key and value have {from} heads but the caches have {to}")
        }
        _ => of(error),
    }
}

const WIDE: &str = "float16, bfloat16 or float32";
const HEADS: &str = "heads=range(start, stop) and destination_head";

fn invalid_cast(from: DType, to: DType) -> String {
    let rule = match (from.size(), to.size()) {
        _ if from == to => {
            "scales apply only when quantising to fp8 from a wider float, or dequantising, so leave cast out"
        }
        _ if is_bits(from) => {
            "integers are never cast, so give the source's Cache a dtype=... that says what they hold"
        }
        _ if is_bits(to) => {
            "nothing is cast to integers, so give the destination's Cache a dtype=... that says what they hold"
        }
        (2.., 1) => "it loses precision, so ask for it with cast=kvpack.Quantize(key_scale, value_scale)",
        (1, 2..) => {
            "ask for it with cast=kvpack.Dequantize(key_scale, value_scale) or, without scales, cast=\"round\""
        }
        _ => "it changes the bits, so ask for a rounding cast with cast=\"round\"",
    };
    if is_bits(from) || is_bits(to) {
        return format!("cannot convert {} to {}: {rule}", name(from), name(to));
    }
    format!("cannot convert {from} to {to} ({} to {}): {rule}", python_name(from), python_name(to))
}
