//! One client of a cluster, and its pools.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use crate::library::{Handle, call, load};
use crate::{Errno, Result, bytes, c_string, check, string};

/// Ten years. A client that was frozen must still be on the blocklist when it wakes.
const BLOCKLISTED_FOR_S: u32 = 315_360_000;

/// What must hold for the data to be safe, whatever `ceph.conf` says. An image or its pool can override these too.
pub(crate) const SAFE_SETTINGS: [(&str, &str); 5] = [
    // It acknowledges writes that no OSD has.
    ("rbd_cache", "false"),
    ("rbd_persistent_cache_mode", "disabled"),
    // A replica may not know yet that this client is blocklisted.
    ("rbd_read_from_replica_policy", "default"),
    // A read would need the image's lock.
    ("rbd_clone_copy_on_read", "false"),
    // Unless librbd has its own copy of the data, a write that it refuses by itself never ends.
    ("rbd_disable_zero_copy_writes", "true"),
];

const SETTINGS: [(&str, &str); 12] = [
    // A write that has timed out may still land.
    ("rados_osd_op_timeout", "0"),
    // Requests to one stuck OSD would use these up, and hold up all others. Our buffers bound them instead.
    ("objecter_inflight_ops", "0"),
    ("objecter_inflight_op_bytes", "0"),
    // A request to an OSD that is down waits for a new map, which is asked for this often.
    ("objecter_tick_interval", "1"),
    ("rados_mon_op_timeout", "10"),
    ("client_mount_timeout", "5"),
    ("rbd_blocklist_on_break_lock", "true"),
    // Our log is on standard error, and its lines have a form.
    ("log_to_stderr", "false"),
    ("err_to_stderr", "false"),
    // Several clients in one process would share its path.
    ("admin_socket", ""),
    ("rbd_non_blocking_aio", "true"),
    // With it a snapshot needs no protection, and can be removed while it has clones.
    ("rbd_default_clone_format", "2"),
];

/// `None` is what Ceph's own tools take.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub conf: Option<PathBuf>,
    /// Without `client.`.
    pub user: Option<String>,
    pub keyring: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConnectError {
    /// With the cause and the fix.
    NoLibrary(String),
    Conf(Errno),
    Connect(Errno),
}

pub struct Cluster {
    handle: Handle,
}

impl Cluster {
    /// Gives up on the monitors after some seconds.
    pub fn connect(credentials: &Credentials) -> std::result::Result<Arc<Self>, ConnectError> {
        load().map_err(ConnectError::NoLibrary)?;
        let cluster = Self::configured(credentials).map_err(ConnectError::Conf)?;
        // SAFETY: the handle lives until the drop.
        check(unsafe { (call().rados_connect)(cluster.handle) }).map_err(ConnectError::Connect)?;
        Ok(Arc::new(cluster))
    }

    fn configured(Credentials { conf, user, keyring }: &Credentials) -> Result<Self> {
        let path = |path: &Path| c_string(path.as_os_str().as_bytes());
        let name = c_string(format!("client.{}", user.as_deref().unwrap_or("admin")))?;
        let conf = conf.as_deref().map(path).transpose()?;
        let mut handle = Handle::NULL;
        // SAFETY: the strings outlive the call, which fills in the handle.
        check(unsafe { (call().rados_create2)(&raw mut handle, c"ceph".as_ptr(), name.as_ptr(), 0) })?;
        let cluster = Self { handle };
        // SAFETY: the handle is live, and a null path or variable stands for Ceph's default.
        unsafe {
            check((call().rados_conf_read_file)(handle, conf.as_ref().map_or(null(), |it| it.as_ptr())))?;
            check((call().rados_conf_parse_env)(handle, null()))?;
        }
        if let Some(keyring) = keyring {
            cluster.set("keyring", keyring.as_os_str().as_bytes())?;
        }
        for (option, value) in SAFE_SETTINGS.into_iter().chain(SETTINGS) {
            cluster.set(option, value.as_bytes())?;
        }
        // It would send every read of this client to replicas. Ceph 18 and older lack it.
        match cluster.set("rados_replica_read_policy", b"default") {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(errno) => return Err(errno),
        }

        Ok(cluster)
    }

    fn set(&self, option: &str, value: &[u8]) -> Result<()> {
        let (option, value) = (c_string(option)?, c_string(value)?);
        // SAFETY: the handle is live, and the call copies both strings.
        check(unsafe { (call().rados_conf_set)(self.handle, option.as_ptr(), value.as_ptr()) }).map(drop)
    }

    /// By which it is blocklisted. Does not wait.
    pub fn address(&self) -> Result<String> {
        let mut text = null_mut();
        // SAFETY: on success the call gives a string from malloc, which is ours to free.
        unsafe {
            check((call().rados_getaddrs)(self.handle, &raw mut text))?;
            let address = string(text);
            libc::free(text.cast());
            Ok(address)
        }
    }

    /// Under which it watches images. Does not wait.
    pub fn client_id(&self) -> u64 {
        // SAFETY: the handle lives until the drop.
        unsafe { (call().rados_get_instance_id)(self.handle) }
    }

    /// The cluster's own. Does not wait.
    pub fn fsid(&self) -> Result<String> {
        let mut text = [0; 64];
        // SAFETY: the call writes less than the length that it is given, so the last zero stays.
        unsafe {
            check((call().rados_cluster_fsid)(self.handle, text.as_mut_ptr(), text.len() - 1))?;
            Ok(string(text.as_ptr()))
        }
    }

    /// Gives the output of a command in JSON, such as `{"prefix": "df"}`. Gives up after some seconds.
    pub fn ask_monitor(&self, command: &str) -> Result<Vec<u8>> {
        let command = c_string(command)?;
        let mut output = null_mut();
        let mut len = 0;
        // SAFETY: there is one command and no input, the status is not asked for, and the output is ours to free.
        unsafe {
            let (no_text, no_len) = (null_mut(), null_mut());
            let commands = [command.as_ptr()];
            let ask = call().rados_mon_command;
            let outcome =
                ask(self.handle, commands.as_ptr(), 1, null(), 0, &raw mut output, &raw mut len, no_text, no_len);
            let answer = bytes(output, len);
            (call().rados_buffer_free)(output);
            check(outcome).map(|_| answer)
        }
    }

    pub fn blocklist(&self, address: &str) -> Result<()> {
        let address = c_string(address)?;
        // SAFETY: the handle is live, and the call only reads the string.
        check(unsafe { (call().rados_blocklist_add)(self.handle, address.as_ptr(), BLOCKLISTED_FOR_S) }).map(drop)
    }

    /// Gets the cluster's latest map, with its blocklist. An OSD catches up with that before it serves this client.
    pub fn catch_up(&self) -> Result<()> {
        // SAFETY: the handle lives until the drop.
        check(unsafe { (call().rados_wait_for_latest_osdmap)(self.handle) }).map(drop)
    }

    /// The default namespace is the empty one.
    pub fn pool(self: &Arc<Self>, name: &str, namespace: &str) -> Result<Arc<Pool>> {
        let (name, namespace) = (c_string(name)?, c_string(namespace)?);
        let mut handle = Handle::NULL;
        // SAFETY: the strings outlive the calls, and no other thread has the new handle while its namespace is set.
        unsafe {
            check((call().rados_ioctx_create)(self.handle, name.as_ptr(), &raw mut handle))?;
            (call().rados_ioctx_set_namespace)(handle, namespace.as_ptr());
        }
        Ok(Arc::new(Pool { handle, cluster: self.clone() }))
    }

    pub(crate) fn finish_watch_callbacks(&self) {
        // SAFETY: the handle lives until the drop.
        unsafe { (call().rados_watch_flush)(self.handle) };
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // SAFETY: each pool keeps its cluster, so none is left.
        unsafe { (call().rados_shutdown)(self.handle) }
    }
}

/// One namespace of a pool.
pub struct Pool {
    pub(crate) handle: Handle,
    pub cluster: Arc<Cluster>,
}

impl Pool {
    /// Does not wait.
    pub fn id(&self) -> i64 {
        // SAFETY: the handle lives until the drop.
        unsafe { (call().rados_ioctx_get_id)(self.handle) }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: each image and watch keeps its pool, and every other call has returned.
        unsafe { (call().rados_ioctx_destroy)(self.handle) }
    }
}
