//! The functions of `librados.h` and `librbd.h` that we call, as of Ceph 16.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;

/// Any of the libraries' opaque handles.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Handle(*mut c_void);

// SAFETY: both libraries lock inside, and let any thread use a handle. What must not be shared is never kept in a struct.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(null_mut());
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct SnapInfo {
    pub id: u64,
    pub size: u64,
    pub name: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct ImageSpec {
    pub id: *const c_char,
    pub name: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct LinkedImageSpec {
    pub pool_id: i64,
    pub pool_name: *const c_char,
    pub pool_namespace: *const c_char,
    pub image_id: *const c_char,
    pub image_name: *const c_char,
    pub trash: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct ImageWatcher {
    pub addr: *const c_char,
    pub id: i64,
    pub cookie: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct ConfigOption {
    pub name: *const c_char,
    pub value: *const c_char,
    pub source: c_int,
}

type Text = *const c_char;
type Data = *mut c_void;
type OnProgress = extern "C" fn(u64, u64, Data) -> c_int;
type OnExtent = unsafe extern "C" fn(u64, usize, c_int, Data) -> c_int;
type OnCompletion = unsafe extern "C" fn(Handle, Data);
type OnNotify = unsafe extern "C" fn(Data, u64, u64, u64, Data, usize);
type OnWatchError = extern "C" fn(Data, u64, c_int);

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            fn find(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: each has the type that its header gives it, and the library is never unloaded.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name).as_bytes()) }?,)* })
            }
        }
    };
}

functions! {
    rados_create2(*mut Handle, Text, Text, u64) -> c_int;
    rados_conf_read_file(Handle, Text) -> c_int;
    rados_conf_parse_env(Handle, Text) -> c_int;
    rados_conf_set(Handle, Text, Text) -> c_int;
    rados_connect(Handle) -> c_int;
    rados_shutdown(Handle);
    rados_getaddrs(Handle, *mut *mut c_char) -> c_int;
    rados_get_instance_id(Handle) -> u64;
    rados_cluster_fsid(Handle, *mut c_char, usize) -> c_int;
    rados_mon_command(Handle, *const Text, usize, Text, usize, *mut *mut c_char, *mut usize, *mut *mut c_char, *mut usize) -> c_int;
    rados_buffer_free(*mut c_char);
    rados_blocklist_add(Handle, Text, u32) -> c_int;
    rados_wait_for_latest_osdmap(Handle) -> c_int;
    rados_ioctx_create(Handle, Text, *mut Handle) -> c_int;
    rados_ioctx_destroy(Handle);
    rados_ioctx_set_namespace(Handle, Text);
    rados_ioctx_get_id(Handle) -> i64;
    rados_break_lock(Handle, Text, Text, Text, Text) -> c_int;

    rados_create_read_op() -> Handle;
    rados_release_read_op(Handle);
    rados_read_op_assert_exists(Handle);
    rados_read_op_omap_get_vals2(Handle, Text, Text, u64, *mut Handle, *mut u8, *mut c_int);
    rados_omap_get_next2(Handle, *mut *mut c_char, *mut *mut c_char, *mut usize, *mut usize) -> c_int;
    rados_omap_get_end(Handle);
    rados_create_write_op() -> Handle;
    rados_release_write_op(Handle);
    rados_write_op_create(Handle, c_int, Text);
    rados_write_op_assert_exists(Handle);
    rados_write_op_assert_version(Handle, u64);
    rados_write_op_omap_set2(Handle, *const Text, *const Text, *const usize, *const usize, usize);
    rados_write_op_remove(Handle);
    rados_aio_create_completion2(Data, Option<OnCompletion>, *mut Handle) -> c_int;
    rados_aio_read_op_operate(Handle, Handle, Handle, Text, c_int) -> c_int;
    rados_aio_write_op_operate(Handle, Handle, Handle, Text, *mut libc::time_t, c_int) -> c_int;
    rados_aio_wait_for_complete(Handle) -> c_int;
    rados_aio_stat(Handle, Text, Handle, *mut u64, *mut libc::time_t) -> c_int;
    rados_aio_get_return_value(Handle) -> c_int;
    rados_aio_get_version(Handle) -> u64;
    rados_aio_release(Handle);

    rados_watch3(Handle, Text, *mut u64, OnNotify, OnWatchError, u32, Data) -> c_int;
    rados_watch_check(Handle, u64) -> c_int;
    rados_unwatch2(Handle, u64) -> c_int;
    rados_watch_flush(Handle) -> c_int;
    rados_notify2(Handle, Text, Text, c_int, u64, *mut *mut c_char, *mut usize) -> c_int;
    rados_notify_ack(Handle, Text, u64, u64, Text, c_int) -> c_int;

    rbd_namespace_exists(Handle, Text, *mut bool) -> c_int;
    rbd_list2(Handle, *mut ImageSpec, *mut usize) -> c_int;
    rbd_image_spec_list_cleanup(*mut ImageSpec, usize);
    rbd_image_options_create(*mut Handle);
    rbd_image_options_destroy(Handle);
    rbd_image_options_set_uint64(Handle, c_int, u64) -> c_int;
    rbd_create4(Handle, Text, u64, Handle) -> c_int;
    rbd_clone3(Handle, Text, Text, Handle, Text, Handle) -> c_int;
    rbd_remove(Handle, Text) -> c_int;
    rbd_open(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_open_by_id(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_open_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_open_by_id_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    rbd_close(Handle) -> c_int;
    rbd_get_id(Handle, *mut c_char, usize) -> c_int;
    rbd_get_size(Handle, *mut u64) -> c_int;
    rbd_get_overlap(Handle, *mut u64) -> c_int;
    rbd_get_features(Handle, *mut u64) -> c_int;
    rbd_update_watch(Handle, *mut u64, unsafe extern "C" fn(Data), Data) -> c_int;
    rbd_update_unwatch(Handle, u64) -> c_int;
    rbd_resize2(Handle, u64, bool, OnProgress, Data) -> c_int;
    rbd_lock_acquire(Handle, c_int) -> c_int;
    rbd_list_lockers(Handle, *mut c_int, *mut c_char, *mut usize, *mut c_char, *mut usize, *mut c_char, *mut usize, *mut c_char, *mut usize) -> isize;
    rbd_watchers_list(Handle, *mut ImageWatcher, *mut usize) -> c_int;
    rbd_watchers_list_cleanup(*mut ImageWatcher, usize);
    rbd_list_children3(Handle, *mut LinkedImageSpec, *mut usize) -> c_int;
    rbd_linked_image_spec_list_cleanup(*mut LinkedImageSpec, usize);
    rbd_config_image_list(Handle, *mut ConfigOption, *mut c_int) -> c_int;
    rbd_config_image_list_cleanup(*mut ConfigOption, c_int);
    rbd_snap_list(Handle, *mut SnapInfo, *mut c_int) -> c_int;
    rbd_snap_list_end(*mut SnapInfo);
    rbd_snap_get_namespace_type(Handle, u64, *mut c_uint) -> c_int;
    rbd_snap_get_timestamp(Handle, u64, *mut libc::timespec) -> c_int;
    rbd_snap_create(Handle, Text) -> c_int;
    rbd_snap_remove(Handle, Text) -> c_int;
    rbd_snap_rollback(Handle, Text) -> c_int;
    rbd_diff_iterate2(Handle, Text, u64, u64, u8, u8, OnExtent, Data) -> c_int;

    rbd_aio_create_completion(Data, OnCompletion, *mut Handle) -> c_int;
    rbd_aio_get_return_value(Handle) -> isize;
    rbd_aio_release(Handle);
    rbd_aio_read(Handle, u64, usize, *mut c_char, Handle) -> c_int;
    rbd_aio_write(Handle, u64, usize, Text, Handle) -> c_int;
    rbd_aio_write_zeroes(Handle, u64, usize, Handle, c_int, c_int) -> c_int;
}

/// Ceph builds its table of options on the stack, which overflows those of our short-lived threads.
const LOADING_STACK_BYTES: usize = 8 << 20;

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// An error says what to install. A later call tries again.
pub fn load() -> Result<(), String> {
    if is_loaded() {
        return Ok(());
    }
    let library = std::thread::scope(|scope| {
        // SAFETY: loading it only sets up Ceph's own statics. It brings librados along, whose symbols are found through it.
        let open = || unsafe { Library::new("librbd.so.1") };
        let thread = std::thread::Builder::new()
            .name("ceph-load".into())
            .stack_size(LOADING_STACK_BYTES)
            .spawn_scoped(scope, open);
        thread.map(|thread| thread.join().expect("loading does not panic"))
    });
    let library = library.map_err(|error| format!("cannot start a thread: {error}; raise the limit on threads"))?;
    let functions = library
        .and_then(|library| Functions::find(Box::leak(library.into())))
        .map_err(|error| format!("cannot load librbd ({error}); install the package librbd1, of Ceph 16 or later"))?;
    _ = FUNCTIONS.set(functions);
    Ok(())
}

/// Ceph's threads may be running then, and its statics must not be destroyed under them at the process's exit.
pub fn is_loaded() -> bool {
    FUNCTIONS.get().is_some()
}

pub(crate) fn call() -> &'static Functions {
    FUNCTIONS.get().expect("every handle comes from a cluster, which has loaded the library")
}
