//! Learns of an image's size whenever any client changes the image.

use std::ffi::c_void;

use crate::library::{Handle, call};
use crate::{Image, Result, check};

struct Listener {
    image: Handle,
    on_size: Box<dyn Fn(u64) + Send + Sync>,
}

pub struct WatchedImage {
    image: Image,
    watch: u64,
    /// librbd has its address.
    _listener: Box<Listener>,
}

unsafe extern "C" fn changed(listener: *mut c_void) {
    let mut bytes = 0;
    // SAFETY: the listener and its image live until the watch has been ended, which waits for this call.
    let (listener, outcome) = unsafe {
        let listener = &*listener.cast::<Listener>();
        (listener, check((call().rbd_get_size)(listener.image, &raw mut bytes)))
    };
    if outcome.is_ok() {
        (listener.on_size)(bytes);
    }
}

impl WatchedImage {
    /// `on_size` runs on a thread of librbd, and the client that has changed the image waits for it.
    pub fn new(image: Image, on_size: impl Fn(u64) + Send + Sync + 'static) -> Result<Self> {
        let listener = Box::new(Listener { image: image.handle, on_size: Box::new(on_size) });
        let mut watch = 0;
        let address = (&raw const *listener).cast_mut().cast();
        // SAFETY: the handle is live, and the listener stays in its box until `drop` has ended the watch.
        check(unsafe { (call().rbd_update_watch)(image.handle, &raw mut watch, changed, address) })?;
        Ok(Self { image, watch, _listener: listener })
    }

    pub fn image(&self) -> &Image {
        &self.image
    }
}

impl Drop for WatchedImage {
    fn drop(&mut self) {
        // SAFETY: the image is closed only after this, and the watch is its own.
        unsafe { (call().rbd_update_unwatch)(self.image.handle, self.watch) };
    }
}
