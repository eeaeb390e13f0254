//! Jobs: many layers as one, whole or in pieces.
//!
//! In Rust, ownership runs each piece once and `?` drops a job that lacks a layer. Here the job sees to both.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvpack::{Job, Piece, Plan, Request};

use crate::arguments::{output, required};
use crate::buffer::{kvpack_buffer, kvpack_const_buffer};
use crate::plan::kvpack_plan;
use crate::request::{OwnedRequest, kvpack_request};
use crate::status::{Failure, KVPACK_ERROR_JOB, Result, boundary, catch, kvpack_status};

/// One request applied to many layers, or a step of attention, whole or in pieces.
///
/// End it with kvpack_job_finish or kvpack_job_cancel.
pub struct kvpack_job(Mutex<State>);

struct State {
    /// It borrows from the fields below, and is declared first so that it is dropped first.
    stage: Stage,
    plans: Vec<Arc<Plan>>,
    /// The request, or the attention.
    _source: Arc<dyn Send + Sync>,
}

#[allow(clippy::large_enum_variant, reason = "a job has one, and is already on the heap")]
enum Stage {
    Open(Job<'static>),
    /// A piece is taken out by the thread that runs it.
    Split(Vec<Option<Piece<'static>>>),
    Failed(Failure),
}

impl Stage {
    /// Why a call that belongs to another stage is refused.
    fn refusal(&self) -> Failure {
        match self {
            Self::Open(_) => KVPACK_ERROR_JOB.because("the job has no pieces until kvpack_job_split"),
            Self::Split(_) => {
                KVPACK_ERROR_JOB.because("the job has been split: add every layer, then split once")
            }
            Self::Failed(failure) => failure.clone(),
        }
    }
}

impl kvpack_job {
    /// `source` is what the job borrows from.
    pub(crate) fn boxed(job: Job<'static>, source: Arc<dyn Send + Sync>) -> *mut Self {
        Box::into_raw(Box::new(Self(Mutex::new(State {
            stage: Stage::Open(job),
            plans: Vec::new(),
            _source: source,
        }))))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        // A panic under the lock fails the job, so what it left behind is never used.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a step that the result depends on: if it fails, so does every later call.
    fn essential(&self, step: impl FnOnce() -> Result) -> Result {
        catch(step).inspect_err(|failure| self.lock().stage = Stage::Failed(failure.clone()))
    }

    /// # Safety
    ///
    /// `plan` must be null, or come from `kvpack_plan_new` and not have been freed.
    unsafe fn add(
        &self,
        plan: *const kvpack_plan,
        add: impl FnOnce(&mut Job<'static>, &'static Plan) -> Result,
    ) -> Result {
        self.essential(|| {
            let State { stage, plans, .. } = &mut *self.lock();
            let Stage::Open(job) = stage else { return Err(stage.refusal()) };
            // SAFETY: the caller passes on C's pointer.
            let plan = &unsafe { required(plan, "plan") }?.0;
            if !plans.last().is_some_and(|last| Arc::ptr_eq(last, plan)) {
                plans.push(plan.clone());
            }
            // SAFETY: `plans` now keeps it alive for longer than `stage` and its pieces.
            add(job, unsafe { &*Arc::as_ptr(plan) })
        })
    }

    /// Takes the job back from C, shows `last` its stage, and frees it.
    ///
    /// # Safety
    ///
    /// `job` must be null, or come from [`boxed`](Self::boxed) and never be used again.
    unsafe fn end(job: *mut Self, last: impl FnOnce(Stage) -> Result) -> Result {
        // SAFETY: it came from `boxed`, and C gives it up.
        let job = unsafe { required(job, "job").map(|_| Box::from_raw(job)) }?;
        let state = job.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        last(state.stage)
    }
}

/// Makes a job with no layers yet. After an error `*job` is NULL.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_job_new(
    request: *const kvpack_request,
    job: *mut *mut kvpack_job,
) -> kvpack_status {
    boundary(|| {
        // SAFETY: the header's contract.
        let (job, request) =
            unsafe { (output(job, "job")?.write(std::ptr::null_mut()), OwnedRequest::read(request)?) };
        // SAFETY: the ids are on the heap, where `State` keeps them for longer than `stage` and its pieces.
        let borrowed = unsafe { std::mem::transmute::<Request<'_>, Request<'static>>(request.borrow()) };
        *job = kvpack_job::boxed(Job::new(borrowed), Arc::new(request));
        Ok(())
    })
}

/// Checks and adds what kvpack_run_in_place would do. The memory must stay valid until the job ends.
///
/// A layer that is added again, with the same memory and conversion, is converted once.
///
/// An error fails the whole job: it runs nothing more, and kvpack_job_finish returns that error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_job_add_in_place(
    job: *mut kvpack_job,
    plan: *const kvpack_plan,
    cache: kvpack_buffer,
) -> kvpack_status {
    // SAFETY: the header's contract.
    boundary(|| unsafe {
        required(job, "job")?.add(plan, |job, plan| Ok(job.add_in_place(plan, cache.borrow("cache")?)?))
    })
}

/// Checks and adds what kvpack_run would do, on the terms of kvpack_job_add_in_place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_job_add(
    job: *mut kvpack_job,
    plan: *const kvpack_plan,
    source: kvpack_const_buffer,
    destination: kvpack_buffer,
) -> kvpack_status {
    // SAFETY: the header's contract.
    boundary(|| unsafe {
        required(job, "job")?.add(plan, |job, plan| {
            Ok(job.add(plan, source.borrow("source")?, destination.borrow("destination")?)?)
        })
    })
}

/// Cuts the work across layers, blocks and heads into `*pieces` pieces, for the caller's own threads.
///
/// There is at least one piece, and fewer than `at_most` where the job is too small to gain from more.
/// After an error `*pieces` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_job_split(
    job: *mut kvpack_job,
    at_most: usize,
    pieces: *mut usize,
) -> kvpack_status {
    boundary(|| {
        // SAFETY: the header's contract.
        let (count, job) = unsafe { (output(pieces, "pieces")?.write(0), required(job, "job")?) };
        let stage = &mut job.lock().stage;
        let Stage::Open(open) = stage else { return Err(stage.refusal()) };
        let whole = std::mem::replace(open, Job::new(&[0; 0]));
        let split = catch(|| {
            let pieces = whole.split(at_most);
            *count = pieces.len();
            *stage = Stage::Split(pieces.into_iter().map(Some).collect());
            Ok(())
        });
        split.inspect_err(|failure| *stage = Stage::Failed(failure.clone()))
    })
}

/// Runs one piece on the calling thread. Different pieces may run at once, in any order.
///
/// No piece runs twice: a second call for it is an error that does no harm.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_job_run_piece(job: *mut kvpack_job, index: usize) -> kvpack_status {
    boundary(|| {
        // SAFETY: the header's contract.
        let job = unsafe { required(job, "job") }?;
        let piece = match &mut job.lock().stage {
            Stage::Split(pieces) => take(pieces, index)?,
            other => return Err(other.refusal()),
        };
        job.essential(|| {
            piece.run();
            Ok(())
        })
    })
}

fn take<'a>(pieces: &mut [Option<Piece<'a>>], index: usize) -> Result<Piece<'a>> {
    let count = pieces.len();
    let fault = match pieces.get_mut(index).map(Option::take) {
        Some(Some(piece)) => return Ok(piece),
        Some(None) => "has already been run".to_owned(),
        None => format!("is out of range: the job has {count}"),
    };
    Err(KVPACK_ERROR_JOB.because(format!("piece {index} {fault}")))
}

/// Does all the work that is left on the calling thread, and frees the job, even after an error.
///
/// KVPACK_OK means that all of it is done. Every other call on the job must have returned.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_job_finish(job: *mut kvpack_job) -> kvpack_status {
    let finish = |stage| {
        match stage {
            Stage::Open(job) => job.run(),
            Stage::Split(pieces) => pieces.into_iter().flatten().for_each(Piece::run),
            Stage::Failed(failure) => return Err(failure),
        }
        Ok(())
    };
    // SAFETY: the header's contract.
    boundary(|| unsafe { kvpack_job::end(job, finish) })
}

/// Frees the job without doing the work that is left; NULL is ignored.
///
/// If a piece has run, the requested blocks are partly converted and must not be used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvpack_job_cancel(job: *mut kvpack_job) {
    // SAFETY: the header's contract.
    _ = catch(|| unsafe { kvpack_job::end(job, |_| Ok(())) });
}

// C shares jobs between threads, where the compiler cannot see it.
const _: () = {
    const fn is_shared<T: Send + Sync>() {}
    is_shared::<kvpack_job>();
    is_shared::<kvpack_plan>();
};
