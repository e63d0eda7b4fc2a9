//! Messages to the clients that watch an object.

use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use crate::library::call;
use crate::{Errno, Pool, Result, bytes, c_string, check};

/// After this, notifications no longer wait for a watcher that has died.
const DROPPED_AFTER_S: u32 = 10;

type Listener = Box<dyn Fn(Notification) + Send + Sync>;

pub struct Notification {
    id: u64,
    cookie: u64,
    pub payload: Vec<u8>,
}

pub struct Watch {
    pool: Arc<Pool>,
    object: CString,
    cookie: u64,
    /// In a box of its own, whose address librados has.
    _listener: Box<Listener>,
}

unsafe extern "C" fn notified(listener: *mut c_void, id: u64, cookie: u64, _: u64, payload: *mut c_void, len: usize) {
    // SAFETY: a watch keeps its listener until its callbacks have ended, and librados gives the payload's length.
    let (listener, payload) = unsafe { (&*listener.cast::<Listener>(), bytes(payload.cast(), len)) };
    listener(Notification { id, cookie, payload });
}

/// [`Watch::is_intact`] tells of it.
extern "C" fn broken(_: *mut c_void, _: u64, _: c_int) {}

/// The answers in the reply to a notification: a count, then each watcher's id and cookie, and its answer with a length.
fn answers_in(reply: &[u8]) -> Option<Vec<Vec<u8>>> {
    let (count, mut rest) = reply.split_first_chunk()?;
    let mut answers = Vec::new();
    for _ in 0..u32::from_le_bytes(*count) {
        let (len, after) = rest.get(2 * size_of::<u64>()..)?.split_first_chunk()?;
        let (answer, after) = after.split_at_checked(u32::from_le_bytes(*len).try_into().ok()?)?;
        answers.push(answer.to_vec());
        rest = after;
    }
    Some(answers)
}

impl Pool {
    /// `listener` runs on a thread of librados, and must not wait. Its sender waits for [`Watch::answer`].
    pub fn watch(
        self: &Arc<Self>,
        object: &str,
        listener: impl Fn(Notification) + Send + Sync + 'static,
    ) -> Result<Watch> {
        let object = c_string(object)?;
        let listener: Box<Listener> = Box::new(Box::new(listener));
        let address = (&raw const *listener).cast_mut().cast();
        let mut cookie = 0;
        // SAFETY: the listener stays at its address until the watch's drop, and a watch that fails has no callback.
        check(unsafe {
            (call().rados_watch3)(
                self.handle,
                object.as_ptr(),
                &raw mut cookie,
                notified,
                broken,
                DROPPED_AFTER_S,
                address,
            )
        })?;
        Ok(Watch { pool: self.clone(), object, cookie, _listener: listener })
    }

    /// Gives the answers of those watchers that have answered in time.
    pub fn notify(&self, object: &str, payload: &[u8], within: Duration) -> Result<Vec<Vec<u8>>> {
        let object = c_string(object)?;
        let len = c_int::try_from(payload.len()).map_err(|_| Errno::MSGSIZE)?;
        let within_ms = u64::try_from(within.as_millis()).unwrap_or(u64::MAX);
        let (mut reply, mut reply_len) = (null_mut(), 0);
        // SAFETY: the call copies the payload, and gives a reply of that length which is ours to free.
        let (outcome, reply) = unsafe {
            let (notify, payload) = (call().rados_notify2, payload.as_ptr().cast());
            let outcome =
                notify(self.handle, object.as_ptr(), payload, len, within_ms, &raw mut reply, &raw mut reply_len);
            let copy = bytes(reply, reply_len);
            (call().rados_buffer_free)(reply);
            (outcome, copy)
        };
        match check(outcome) {
            Ok(_) | Err(Errno::TIMEDOUT) => Ok(answers_in(&reply).unwrap_or_default()),
            Err(errno) => Err(errno),
        }
    }
}

impl Watch {
    /// Otherwise it may have missed notifications, and gets no more. Does not wait.
    pub fn is_intact(&self) -> bool {
        // SAFETY: the cookie is that of a watch which ends only with the drop.
        check(unsafe { (call().rados_watch_check)(self.pool.handle, self.cookie) }).is_ok()
    }

    /// Does not wait.
    pub fn answer(&self, Notification { id, cookie, .. }: &Notification, answer: &[u8]) {
        let Ok(len) = c_int::try_from(answer.len()) else { return };
        // SAFETY: the call copies the answer. It only sends the id and the cookie on, so those of an older watch do no harm.
        unsafe {
            (call().rados_notify_ack)(self.pool.handle, self.object.as_ptr(), *id, *cookie, answer.as_ptr().cast(), len)
        };
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // SAFETY: this is the cookie's last use. Whatever the OSD says, librados calls the listener no more.
        unsafe { (call().rados_unwatch2)(self.pool.handle, self.cookie) };
        self.pool.cluster.finish_watch_callbacks();
    }
}
