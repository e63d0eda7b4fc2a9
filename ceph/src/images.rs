//! Lists, makes and removes a pool's images.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use crate::library::{Handle, ImageSpec, call};
use crate::locks::EXCLUSIVE_LOCK;
use crate::{Errno, Pool, Result, c_string, check, string};

const OPTION_FEATURES_SET: c_int = 8;

const LAYERING: u64 = 1;

/// For librbd's lists. `fill` is given an array and its length, and sets the latter to what it has filled or needs.
///
/// # Safety
/// After success, `fill` has filled in as many entries as it says.
pub(crate) unsafe fn listed<T: Copy>(mut fill: impl FnMut(*mut T, &mut usize) -> c_int) -> Result<Vec<T>> {
    let mut len = 64;
    loop {
        let mut entries = vec![MaybeUninit::<T>::zeroed(); len];
        match check(fill(entries.as_mut_ptr().cast(), &mut len)) {
            // SAFETY: the caller vouches for these.
            Ok(_) => return Ok(entries.iter().take(len).map(|entry| unsafe { entry.assume_init() }).collect()),
            Err(Errno::RANGE) => len = len.max(entries.len()) + 16,
            Err(errno) => return Err(errno),
        }
    }
}

/// Runs `make` with the options of our images, which have whatever else the cluster gives new ones.
fn with_options(make: impl FnOnce(Handle) -> c_int) -> Result<()> {
    let mut options = Handle::NULL;
    // SAFETY: the options are made here, and destroyed once, after their last use.
    unsafe {
        (call().rbd_image_options_create)(&raw mut options);
        (call().rbd_image_options_set_uint64)(options, OPTION_FEATURES_SET, LAYERING | EXCLUSIVE_LOCK);

        let outcome = make(options);
        (call().rbd_image_options_destroy)(options);
        check(outcome).map(drop)
    }
}

impl Pool {
    pub fn has_namespace(&self, name: &str) -> Result<bool> {
        let name = c_string(name)?;
        let mut exists = false;
        // SAFETY: the handle is live, and the call only sets the flag.
        check(unsafe { (call().rbd_namespace_exists)(self.handle, name.as_ptr(), &raw mut exists) })?;
        Ok(exists)
    }

    pub fn image_names(&self) -> Result<Vec<String>> {
        // SAFETY: the call sets the length to the entries that it has filled, whose strings live until the clean-up.
        unsafe {
            let mut all = listed::<ImageSpec>(|entries, len| (call().rbd_list2)(self.handle, entries, len))?;
            let names = all.iter().map(|image| string(image.name)).collect();
            (call().rbd_image_spec_list_cleanup)(all.as_mut_ptr(), all.len());
            Ok(names)
        }
    }

    pub fn create_image(&self, name: &str, bytes: u64) -> Result<()> {
        let name = c_string(name)?;
        // SAFETY: the handle, the name and the options outlive the call.
        with_options(|options| unsafe { (call().rbd_create4)(self.handle, name.as_ptr(), bytes, options) })
    }

    /// `parent` must be a pool of the same cluster.
    pub fn clone_image(&self, name: &str, parent: &Self, image: &str, snapshot: &str) -> Result<()> {
        let (name, image, snapshot) = (c_string(name)?, c_string(image)?, c_string(snapshot)?);
        // SAFETY: the handles, the names and the options outlive the call.
        with_options(|options| unsafe {
            (call().rbd_clone3)(parent.handle, image.as_ptr(), snapshot.as_ptr(), self.handle, name.as_ptr(), options)
        })
    }

    /// Ceph refuses that for one that has snapshots, or that a client has open.
    pub fn remove_image(&self, name: &str) -> Result<()> {
        let name = c_string(name)?;
        // SAFETY: the handle and the name outlive the call.
        check(unsafe { (call().rbd_remove)(self.handle, name.as_ptr()) }).map(drop)
    }
}
