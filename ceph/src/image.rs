//! An open image, with its snapshots.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::cluster::SAFE_SETTINGS;
use crate::images::listed;
use crate::library::{ConfigOption, Handle, LinkedImageSpec, SnapInfo, call};
use crate::{Pool, Result, c_string, check, string};

const USER_SNAPSHOT: c_uint = 0;

type Open = unsafe extern "C" fn(Handle, *const c_char, *mut Handle, *const c_char) -> c_int;

pub struct Image {
    pub(crate) handle: Handle,
    pub(crate) pool: Arc<Pool>,
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    /// A later snapshot has a higher one.
    pub id: u64,
    pub name: String,
    pub bytes: u64,
    pub created: SystemTime,
}

extern "C" fn ignore_progress(_: u64, _: u64, _: *mut c_void) -> c_int {
    0
}

unsafe extern "C" fn push_extent(offset: u64, len: usize, _: c_int, extents: *mut c_void) -> c_int {
    // SAFETY: `Image::changes` passes its vector, and librbd calls this on that very thread.
    unsafe { &mut *extents.cast::<Vec<Range<u64>>>() }.push(offset..offset + len as u64);
    0
}

/// For the lists whose lengths are ints.
fn with_int(len: &mut usize, call: impl FnOnce(*mut c_int) -> c_int) -> c_int {
    let mut narrow = c_int::try_from(*len).unwrap_or(c_int::MAX);
    let outcome = call(&raw mut narrow);
    *len = usize::try_from(narrow).unwrap_or(0);
    outcome
}

impl Pool {
    fn open(self: &Arc<Self>, open: Open, image: &str, snapshot: Option<&str>) -> Result<Image> {
        let (image, snapshot) = (c_string(image)?, snapshot.map(c_string).transpose()?);
        let mut handle = Handle::NULL;
        // SAFETY: the names outlive the call, which fills in the handle. A null snapshot stands for the image itself.
        check(unsafe {
            open(self.handle, image.as_ptr(), &raw mut handle, snapshot.as_ref().map_or(null(), |it| it.as_ptr()))
        })?;
        Ok(Image { handle, pool: self.clone() })
    }

    /// For reading. Such a handle takes no lock and does not watch the image, so it keeps the size that it has found.
    pub fn look_at_image(self: &Arc<Self>, name: &str, snapshot: Option<&str>) -> Result<Image> {
        self.open(call().rbd_open_read_only, name, snapshot)
    }

    pub fn open_image(self: &Arc<Self>, name: &str) -> Result<Image> {
        self.open(call().rbd_open, name, None)
    }
}

impl Image {
    /// The same image whatever its name is by now, as [`Pool::look_at_image`] gives it.
    pub fn look_again(&self, snapshot: Option<&str>) -> Result<Self> {
        self.pool.open(call().rbd_open_by_id_read_only, &self.id()?, snapshot)
    }

    /// The same, as [`Pool::open_image`] gives it. At a snapshot it only watches.
    pub fn open_again(&self, snapshot: Option<&str>) -> Result<Self> {
        self.pool.open(call().rbd_open_by_id, &self.id()?, snapshot)
    }

    /// No other image of its pool ever has the same. One in RBD's format 1 has none.
    pub fn id(&self) -> Result<String> {
        let mut text = [0; 256];
        // SAFETY: the call writes less than the length that it is given, so the last zero stays.
        unsafe {
            check((call().rbd_get_id)(self.handle, text.as_mut_ptr(), text.len() - 1))?;
            Ok(string(text.as_ptr()))
        }
    }

    /// The object that has its lock and its watchers.
    pub(crate) fn header(&self) -> Result<CString> {
        c_string(format!("rbd_header.{}", self.id()?))
    }

    pub fn bytes(&self) -> Result<u64> {
        let mut bytes = 0;
        // SAFETY: the handle is live, and the call only sets the number.
        check(unsafe { (call().rbd_get_size)(self.handle, &raw mut bytes) })?;
        Ok(bytes)
    }

    /// It never shrinks.
    pub fn grow(&self, bytes: u64) -> Result<()> {
        if self.bytes()? >= bytes {
            return Ok(());
        }
        // SAFETY: the handle is live, and the callback uses no data.
        check(unsafe { (call().rbd_resize2)(self.handle, bytes, false, ignore_progress, null_mut()) }).map(drop)
    }

    /// The names of the clones of its snapshots, also of those that have been removed.
    pub fn clones(&self) -> Result<Vec<String>> {
        // SAFETY: the call sets the length to the entries that it has filled, whose strings live until the clean-up.
        unsafe {
            let mut all =
                listed::<LinkedImageSpec>(|entries, len| (call().rbd_list_children3)(self.handle, entries, len))?;
            let names = all.iter().map(|it| format!("{}/{}", string(it.pool_name), string(it.image_name))).collect();
            (call().rbd_linked_image_spec_list_cleanup)(all.as_mut_ptr(), all.len());
            Ok(names)
        }
    }

    /// An option that the image or its pool sets, and under which a request could hang or be wrong.
    pub fn unsafe_setting(&self) -> Result<Option<&'static str>> {
        let list = call().rbd_config_image_list;
        // SAFETY: the call sets the length to the entries that it has filled, whose strings live until the clean-up.
        let options = unsafe {
            let mut all = listed::<ConfigOption>(|entries, len| with_int(len, |len| list(self.handle, entries, len)))?;
            let options = Vec::from_iter(all.iter().map(|it| (string(it.name), string(it.value))));
            (call().rbd_config_image_list_cleanup)(all.as_mut_ptr(), c_int::try_from(all.len()).unwrap_or(0));
            options
        };
        let differs =
            |&(option, safe): &(&str, &str)| options.iter().any(|(name, value)| name == option && value != safe);
        Ok(SAFE_SETTINGS.into_iter().find(differs).map(|(option, _)| option))
    }

    /// Oldest first, without those that Ceph keeps for itself.
    pub fn snapshots(&self) -> Result<Vec<Snapshot>> {
        let fill = |entries, len: &mut usize| {
            // SAFETY: `listed` gives an array of that length.
            let count = with_int(len, |len| unsafe { (call().rbd_snap_list)(self.handle, entries, len) });
            // The last has no name, and ends the list.
            *len = usize::try_from(count).map_or(*len, |count| count + 1);
            count
        };
        // SAFETY: `fill` counts the entries that have been filled, whose strings live until the clean-up.
        let found = unsafe {
            let mut all = listed::<SnapInfo>(fill)?;
            let named = all.iter().filter(|it| !it.name.is_null());
            let found = Vec::from_iter(named.map(|it| (it.id, string(it.name), it.size)));
            (call().rbd_snap_list_end)(all.as_mut_ptr());
            found
        };
        let mut snapshots = Vec::new();
        for (id, name, bytes) in found {
            let mut kind = 0;
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: the id is one of this handle's, and each call only sets its number.
            unsafe {
                check((call().rbd_snap_get_namespace_type)(self.handle, id, &raw mut kind))?;
                check((call().rbd_snap_get_timestamp)(self.handle, id, &raw mut time))?;
            }
            let age = Duration::new(time.tv_sec.try_into().unwrap_or(0), time.tv_nsec.try_into().unwrap_or(0));
            if kind == USER_SNAPSHOT {
                snapshots.push(Snapshot { id, name, bytes, created: SystemTime::UNIX_EPOCH + age });
            }
        }
        Ok(snapshots)
    }

    fn with_snapshot(&self, act: unsafe extern "C" fn(Handle, *const c_char) -> c_int, name: &str) -> Result<()> {
        let name = c_string(name)?;
        // SAFETY: the handle and the name outlive the call.
        check(unsafe { act(self.handle, name.as_ptr()) }).map(drop)
    }

    /// librbd has the client with the image's lock do it, between two of its writes.
    pub fn take_snapshot(&self, name: &str) -> Result<()> {
        self.with_snapshot(call().rbd_snap_create, name)
    }

    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        self.with_snapshot(call().rbd_snap_remove, name)
    }

    /// It also gets the snapshot's size.
    pub fn roll_back(&self, name: &str) -> Result<()> {
        self.with_snapshot(call().rbd_snap_rollback, name)
    }

    /// How much of a clone can show its parent's data. For any other image it is zero.
    fn inherited_bytes(&self) -> Result<u64> {
        let mut bytes = 0;
        // SAFETY: the handle is live, and the call only sets the number.
        check(unsafe { (call().rbd_get_overlap)(self.handle, &raw mut bytes) })?;
        Ok(bytes)
    }

    /// The parts of `bytes` that may have changed since an earlier snapshot, or else those that may have data.
    pub fn changes(&self, since: Option<&str>, bytes: Range<u64>) -> Result<Vec<Range<u64>>> {
        let since = since.map(c_string).transpose()?;
        let mut extents: Vec<Range<u64>> = Vec::new();
        // librbd takes a parent that it fails to list for an empty one.
        let (with_parent, in_whole_objects) = (0, 0);
        let inherited = bytes.start..bytes.end.min(self.inherited_bytes()?);
        if since.is_none() && !inherited.is_empty() {
            extents.push(inherited);
        }
        // SAFETY: the name and the vector outlive the call, and `push_extent` is the vector's only user meanwhile.
        check(unsafe {
            let (since, len) = (since.as_ref().map_or(null(), |it| it.as_ptr()), bytes.end - bytes.start);
            let found = (&raw mut extents).cast();
            (call().rbd_diff_iterate2)(
                self.handle,
                since,
                bytes.start,
                len,
                with_parent,
                in_whole_objects,
                push_extent,
                found,
            )
        })?;
        Ok(extents)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use. The call waits for the image's requests, and frees it even if it fails.
        unsafe { (call().rbd_close)(self.handle) };
    }
}
