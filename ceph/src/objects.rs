//! Objects that hold keys and values. A full cluster still lets those be changed, unlike an object's data.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::{null, null_mut};

use crate::library::{Handle, call};
use crate::{Errno, Pool, Result, bytes, c_string, check};

/// Such a write does not wait for a full cluster, and fails only if it needs room.
const FULL_TRY: c_int = 64;
const CREATE_EXCLUSIVE: c_int = 1;
const MAX_KEYS: u64 = 1024;

pub struct Object {
    pub version: u64,
    pub values: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone, Copy)]
pub enum Condition {
    None,
    IsAbsent,
    HasVersion(u64),
}

/// Starts an operation and waits for it. Gives the object's version, which the blocking calls keep for a whole pool.
fn run(start: impl FnOnce(Handle) -> c_int) -> Result<u64> {
    let mut completion = Handle::NULL;
    // SAFETY: the completion has no callback, is waited for only if it has been started, and is released once.
    unsafe {
        check((call().rados_aio_create_completion2)(null_mut(), None, &raw mut completion))?;
        let outcome = check(start(completion)).and_then(|_| {
            (call().rados_aio_wait_for_complete)(completion);
            check((call().rados_aio_get_return_value)(completion))?;
            Ok((call().rados_aio_get_version)(completion))
        });
        (call().rados_aio_release)(completion);
        outcome
    }
}

fn if_it_exists<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Errno::NOENT) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Pool {
    /// With no more than `most_keys` of its values.
    fn look_at(&self, object: &str, most_keys: u64) -> Result<Option<Object>> {
        let object = c_string(object)?;
        let mut values = BTreeMap::new();
        let mut entries = Handle::NULL;
        // SAFETY: `run` returns only when the operation has ended, and each entry is copied before the next is asked for.
        let version = unsafe {
            let op = (call().rados_create_read_op)();
            (call().rados_read_op_assert_exists)(op);
            (call().rados_read_op_omap_get_vals2)(
                op,
                null(),
                null(),
                most_keys,
                &raw mut entries,
                null_mut(),
                null_mut(),
            );
            let version = run(|done| (call().rados_aio_read_op_operate)(op, self.handle, done, object.as_ptr(), 0));
            let (mut key, mut key_len) = (null_mut(), 0);
            let (mut value, mut len) = (null_mut(), 0);
            while version.is_ok()
                && (call().rados_omap_get_next2)(entries, &raw mut key, &raw mut value, &raw mut key_len, &raw mut len)
                    == 0
                && !key.is_null()
            {
                values.insert(String::from_utf8_lossy(&bytes(key, key_len)).into_owned(), bytes(value, len));
            }
            (call().rados_omap_get_end)(entries);
            (call().rados_release_read_op)(op);
            version
        };
        if_it_exists(version.map(|version| Object { version, values }))
    }

    pub fn read_object(&self, object: &str) -> Result<Option<Object>> {
        self.look_at(object, MAX_KEYS)
    }

    pub fn object_version(&self, object: &str) -> Result<Option<u64>> {
        Ok(self.look_at(object, 0)?.map(|object| object.version))
    }

    /// `fill` adds the steps to a write operation.
    fn change(&self, object: &str, fill: impl FnOnce(Handle)) -> Result<u64> {
        let object = c_string(object)?;
        // SAFETY: the operation is released once, when `run` has seen it end.
        unsafe {
            let op = (call().rados_create_write_op)();
            fill(op);
            let operate = call().rados_aio_write_op_operate;
            let version = run(|done| operate(op, self.handle, done, object.as_ptr(), null_mut(), FULL_TRY));
            (call().rados_release_write_op)(op);
            version
        }
    }

    /// Gives the object's new version, or `None` if the condition does not hold.
    pub fn set_value(&self, object: &str, key: &str, value: &[u8], condition: Condition) -> Result<Option<u64>> {
        // SAFETY: `change` gives a live operation, which copies the key and the value, of the lengths that it is given.
        let outcome = self.change(object, |op| unsafe {
            match condition {
                Condition::None => {}
                Condition::IsAbsent => (call().rados_write_op_create)(op, CREATE_EXCLUSIVE, null()),
                Condition::HasVersion(version) => {
                    (call().rados_write_op_assert_exists)(op);
                    (call().rados_write_op_assert_version)(op, version);
                }
            }
            let (keys, values) = ([key.as_ptr().cast()], [value.as_ptr().cast()]);
            (call().rados_write_op_omap_set2)(op, keys.as_ptr(), values.as_ptr(), &key.len(), &value.len(), 1);
        });
        match (outcome, condition) {
            (Err(Errno::EXIST), Condition::IsAbsent) => Ok(None),
            (Err(Errno::RANGE | Errno::OVERFLOW | Errno::NOENT), Condition::HasVersion(_)) => Ok(None),
            (outcome, _) => outcome.map(Some),
        }
    }

    /// One that is not there is no error.
    pub fn remove_object(&self, object: &str) -> Result<()> {
        // SAFETY: `change` gives a live operation.
        if_it_exists(self.change(object, |op| unsafe { (call().rados_write_op_remove)(op) })).map(drop)
    }
}
