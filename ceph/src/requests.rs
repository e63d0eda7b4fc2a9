//! Reads and writes that end in a callback.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::mpsc;

use crate::library::{Handle, call};
use crate::{Errno, Image, Pool, Result, check};

/// Each has a buffer of its own, since nothing can call a request back from librbd.
pub enum Request {
    Read {
        offset: u64,
        len: usize,
    },
    Write {
        offset: u64,
        data: Vec<u8>,
    },
    /// Frees what it can. Unlike a discard, it leaves zeroes in all of its range.
    ///
    /// librbd asks no OSD about objects that it believes absent, even once it is fenced. So it ends only when the OSD of
    /// the image's header has answered too, which the next holder of the lock will have used.
    Zero {
        offset: u64,
        len: usize,
    },
}

type OnEnd = Box<dyn FnOnce(Result<Vec<u8>>) + Send>;

struct Started {
    data: Vec<u8>,
    /// Of a read, whose buffer is empty until it has ended.
    wanted: Option<usize>,
    on_end: OnEnd,
}

unsafe extern "C" fn ended(completion: Handle, started: *mut c_void) {
    // SAFETY: `Image::start` has given up the box and the completion to this one call.
    let (started, outcome) = unsafe {
        let outcome = check((call().rbd_aio_get_return_value)(completion));
        (call().rbd_aio_release)(completion);
        (Box::from_raw(started.cast::<Started>()), outcome)
    };
    let Started { mut data, wanted, on_end } = *started;
    on_end(outcome.and_then(|moved| match wanted {
        // The image has been shrunk.
        Some(wanted) if moved != wanted => Err(Errno::NODATA),
        Some(wanted) => {
            // SAFETY: librbd has filled in this much, which is the capacity that was asked for.
            unsafe { data.set_len(wanted) };
            Ok(data)
        }
        None => Ok(Vec::new()),
    }));
}

unsafe extern "C" fn confirmed(completion: Handle, on_end: *mut c_void) {
    // SAFETY: `confirm` has given up the box and the completion to this one call.
    let (on_end, outcome) = unsafe {
        let outcome = check((call().rados_aio_get_return_value)(completion));
        (call().rados_aio_release)(completion);
        (Box::from_raw(on_end.cast::<OnEnd>()), outcome)
    };
    on_end(outcome.map(|_| Vec::new()));
}

/// Ends once an OSD has said that the object is there.
fn confirm(pool: &Pool, object: &CStr, on_end: OnEnd) {
    let on_end = Box::into_raw(Box::new(on_end));
    let mut completion = Handle::NULL;
    // SAFETY: the box lives until `confirmed` takes it, and neither size nor time is asked for. Neither call fails.
    unsafe {
        (call().rados_aio_create_completion2)(on_end.cast(), Some(confirmed), &raw mut completion);
        (call().rados_aio_stat)(pool.handle, object.as_ptr(), completion, null_mut(), null_mut());
    }
}

impl Image {
    fn after_confirming(&self, on_end: OnEnd) -> OnEnd {
        let (pool, header) = (self.pool.clone(), self.header());
        Box::new(move |outcome| match outcome.and(header) {
            Ok(header) => confirm(&pool, &header, on_end),
            Err(errno) => on_end(Err(errno)),
        })
    }

    /// Takes some microseconds. `on_end` gets a read's data, on a thread of librbd. It must not wait, or drop an image.
    pub fn start(&self, request: Request, on_end: impl FnOnce(Result<Vec<u8>>) + Send + 'static) {
        let (offset, len, wanted, is_zeroing, mut data) = match request {
            Request::Read { offset, len } => (offset, len, Some(len), false, Vec::with_capacity(len)),
            Request::Write { offset, data } => (offset, data.len(), None, false, data),
            Request::Zero { offset, len } => (offset, len, None, true, Vec::new()),
        };
        let buffer = data.as_mut_ptr().cast();
        let on_end = if is_zeroing { self.after_confirming(Box::new(on_end)) } else { Box::new(on_end) };
        let started = Box::into_raw(Box::new(Started { data, wanted, on_end }));
        let mut completion = Handle::NULL;
        // SAFETY: the buffer has `len` bytes, and lives in the box until `ended` takes that. None of these calls fails: an
        // error comes to the completion.
        unsafe {
            (call().rbd_aio_create_completion)(started.cast(), ended, &raw mut completion);
            if is_zeroing {
                (call().rbd_aio_write_zeroes)(self.handle, offset, len, completion, 0, 0);
            } else if wanted.is_some() {
                (call().rbd_aio_read)(self.handle, offset, len, buffer, completion);
            } else {
                (call().rbd_aio_write)(self.handle, offset, len, buffer, completion);
            }
        }
    }

    /// Starts them all, and waits for all.
    pub fn run(&self, requests: impl IntoIterator<Item = Request>) -> Result<()> {
        let (report, outcomes) = mpsc::channel();
        for request in requests {
            let report = report.clone();
            self.start(request, move |outcome| _ = report.send(outcome));
        }
        drop(report);
        Vec::from_iter(outcomes).into_iter().try_for_each(|outcome| outcome.map(drop))
    }
}
