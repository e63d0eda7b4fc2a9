//! Who has an image open, and who has its lock.

use std::ffi::c_int;

use crate::images::listed;
use crate::library::{ImageWatcher, call};
use crate::{Errno, Image, Result, c_string, check, string};

pub(crate) const EXCLUSIVE_LOCK: u64 = 4;
const JOURNALING: u64 = 64;
const DIRTY_CACHE: u64 = 1 << 11;
const LOCK_MODE_EXCLUSIVE: c_int = 0;
const LIST_BYTES: usize = 4096;

pub struct Watcher {
    pub client_id: u64,
    pub address: String,
}

#[derive(PartialEq, Eq)]
pub struct Locker {
    /// Such as `client.4123`.
    client: String,
    cookie: String,
    pub address: String,
}

impl Locker {
    pub fn is(&self, watcher: &Watcher) -> bool {
        self.client == format!("client.{}", watcher.client_id)
    }
}

impl Image {
    /// The clients that have it open. One that has died stays for about 30 s.
    pub fn watchers(&self) -> Result<Vec<Watcher>> {
        // SAFETY: the call sets the length to the entries that it has filled, whose strings live until the clean-up.
        unsafe {
            let mut all = listed::<ImageWatcher>(|entries, len| (call().rbd_watchers_list)(self.handle, entries, len))?;
            let watchers =
                all.iter().map(|it| Watcher { client_id: it.id.cast_unsigned(), address: string(it.addr) }).collect();
            (call().rbd_watchers_list_cleanup)(all.as_mut_ptr(), all.len());
            Ok(watchers)
        }
    }

    fn has_feature(&self, feature: u64) -> Result<bool> {
        let mut features = 0;
        // SAFETY: the handle is live, and the call only sets the number.
        check(unsafe { (call().rbd_get_features)(self.handle, &raw mut features) })?;
        Ok(features & feature != 0)
    }

    pub fn has_lock(&self) -> Result<bool> {
        self.has_feature(EXCLUSIVE_LOCK)
    }

    /// Then only the handle with the lock can read.
    pub fn has_journal(&self) -> Result<bool> {
        self.has_feature(JOURNALING)
    }

    /// Then a client may have acknowledged writes that only its persistent cache holds. librbd opens it all the same.
    pub fn has_dirty_cache(&self) -> Result<bool> {
        self.has_feature(DIRTY_CACHE)
    }

    /// Keeps other programs from writing until this handle is closed, if the image has a lock at all.
    pub fn lock(&self) -> Result<()> {
        if self.has_lock()? {
            // SAFETY: the handle lives until the drop.
            check(unsafe { (call().rbd_lock_acquire)(self.handle, LOCK_MODE_EXCLUSIVE) })?;
        }
        Ok(())
    }

    /// As they were when this handle last read the image's header. Those that have died with the lock count too.
    pub fn lockers(&self) -> Result<Vec<Locker>> {
        let mut is_exclusive = 0;
        // The tag, and then the clients, cookies and addresses, each of which ends in a zero byte.
        let mut lists = [[0u8; LIST_BYTES]; 4];
        let mut lens = [LIST_BYTES; 4];
        let [tag, clients, cookies, addresses] = lists.each_mut().map(|list| list.as_mut_ptr().cast());
        let [tag_len, clients_len, cookies_len, addresses_len] = lens.each_mut().map(std::ptr::from_mut);
        let list = call().rbd_list_lockers;
        // SAFETY: each buffer has the length that is given with it.
        let count = check(unsafe {
            list(
                self.handle,
                &raw mut is_exclusive,
                tag,
                tag_len,
                clients,
                clients_len,
                cookies,
                cookies_len,
                addresses,
                addresses_len,
            )
        })?;
        let item = |list: usize, index: usize| {
            String::from_utf8_lossy(lists[list].split(|&byte| byte == 0).nth(index).unwrap_or_default()).into_owned()
        };
        Ok((0..count)
            .map(|index| Locker { client: item(1, index), cookie: item(2, index), address: item(3, index) })
            .collect())
    }

    /// For a client that has been blocklisted. librbd would blocklist it again, and then for an hour only.
    pub fn break_lock(&self, Locker { client, cookie, .. }: &Locker) -> Result<()> {
        let header = self.header()?;
        let (client, cookie) = (c_string(client.as_str())?, c_string(cookie.as_str())?);
        // SAFETY: the handle and the strings outlive the call.
        let outcome = check(unsafe {
            (call().rados_break_lock)(
                self.pool.handle,
                header.as_ptr(),
                c"rbd_lock".as_ptr(),
                client.as_ptr(),
                cookie.as_ptr(),
            )
        });
        if outcome == Err(Errno::NOENT) { Ok(()) } else { outcome.map(drop) }
    }
}
