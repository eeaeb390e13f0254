//! Choosing a backend, once for the process.

use std::sync::LazyLock;

use super::Backend;
use super::trial::{self, Verdict};
use crate::Result;
use crate::arch::may_read_the_clock;
use crate::format::DType;
use crate::tuning::{TILED_GROUP, WINNING_TIME};

/// The backend that plans use unless they force another, from [`Backend::selected`].
///
/// ```
/// # use kvpack::*;
/// let selection = Backend::selected()?;
/// println!("{}: {}", selection.backend, selection.reason);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Selection {
    /// The backend.
    pub backend: Backend,
    /// Why it was chosen, for people to read.
    pub reason: String,
    is_forced: bool,
}

impl Backend {
    /// The backend that `KVPACK_BACKEND` names or, if that is unset, empty or `auto`, the fastest available.
    ///
    /// The first call decides for the whole process. It takes `Amx` only if the process already holds
    /// [permission](Self::enable), and a trial of about a millisecond finds it the same as `Avx512` and faster.
    ///
    /// # Errors
    ///
    /// The variable names a backend that is unknown or cannot run here.
    pub fn selected() -> Result<&'static Selection> {
        static SELECTION: LazyLock<Result<Selection>> = LazyLock::new(select);
        SELECTION.as_ref().map_err(Clone::clone)
    }

    /// For attention with so many query heads for each KV head. A trial of packing says nothing about that.
    pub(crate) fn for_attention(cache: DType, group: usize) -> Result<Self> {
        let tiles_win =
            matches!((cache, group), (DType::F8E4M3 | DType::F8E5M2, _) | (DType::Bf16, TILED_GROUP..));
        Ok(match Self::selected()? {
            Selection { backend: Self::Amx | Self::Avx512, is_forced: false, .. } => {
                if tiles_win && Self::Amx.available().is_ok() { Self::Amx } else { Self::Avx512 }
            }
            selection => selection.backend,
        })
    }
}

fn select() -> Result<Selection> {
    let setting = std::env::var_os("KVPACK_BACKEND").unwrap_or_default();
    if !setting.is_empty() && setting != "auto" {
        let backend: Backend = setting.to_string_lossy().parse()?;
        backend.enable()?;
        return Ok(Selection { backend, is_forced: true, reason: "KVPACK_BACKEND names it".to_owned() });
    }
    if Backend::Avx512.available().is_ok() && may_read_the_clock() {
        let trial = Backend::Amx.available().and_then(|()| trial::run(Backend::Amx, Backend::Avx512));
        let emulated = trial.is_ok() && Backend::Amx.is_emulated();
        let mut selection = amx_or_avx512(trial);
        if emulated {
            selection.reason += " (emulated, so the time means nothing)";
        }
        return Ok(selection);
    }
    Ok(
        match [Backend::Avx512, Backend::Avx2, Backend::Neon]
            .into_iter()
            .find(|backend| backend.available().is_ok())
        {
            Some(backend) => Selection {
                backend,
                is_forced: false,
                reason: "the widest vectors that this CPU has".to_owned(),
            },
            None => Selection {
                backend: Backend::Portable,
                is_forced: false,
                reason: "this CPU has no tuned backend".to_owned(),
            },
        },
    )
}

fn amx_or_avx512(trial: Result<Verdict>) -> Selection {
    let (backend, reason) = match trial {
        Err(error) => (Backend::Avx512, format!("the widest vectors that this CPU has; {error}")),
        Ok(Verdict::Differs) => (Backend::Avx512, "amx wrote other bytes in a trial".to_owned()),
        Ok(Verdict::Identical { time }) if time <= WINNING_TIME => (
            Backend::Amx,
            format!("in a trial it wrote the same bytes as avx512, in at most {time:.2} of the time"),
        ),
        Ok(Verdict::Identical { time }) => (
            Backend::Avx512,
            format!("amx was not clearly faster in a trial: it took up to {time:.2} times as long"),
        ),
    };
    Selection { backend, reason, is_forced: false }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn amx_is_chosen_only_when_permitted_identical_and_clearly_faster() {
        let unavailable = Error::BackendUnavailable { backend: Backend::Amx, reason: "no permission" };
        for (trial, backend, reason) in [
            (Ok(Verdict::Identical { time: 0.8 }), Backend::Amx, "0.80"),
            (Ok(Verdict::Identical { time: 0.99 }), Backend::Avx512, "0.99"),
            (Ok(Verdict::Identical { time: 1.7 }), Backend::Avx512, "1.70"),
            (Ok(Verdict::Differs), Backend::Avx512, "other bytes"),
            (Err(unavailable), Backend::Avx512, "no permission"),
        ] {
            let selection = amx_or_avx512(trial);
            assert_eq!(selection.backend, backend);
            assert!(selection.reason.contains(reason), "{}", selection.reason);
        }
    }
}
