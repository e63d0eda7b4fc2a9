//! Which shared receive queue a connection gets on a device.

use super::DEFAULT_SHARED_RECEIVES;
use crate::shared_receives::Shape;
use crate::{DeviceInfo, Plan};

const MIN_SHARED_RECEIVES: u16 = 16;
/// For 112 queues of the default depth, in 1 MiB.
const WHOLE_WINDOW_RECEIVES: u16 = 16383;

/// The kinds of shared receive queue that a device has.
#[derive(Default)]
pub(super) struct Shapes {
    /// Only where its hosts must never find a queue empty.
    pub without_data: Option<Shape>,
    general: Option<Shape>,
}

impl Shapes {
    /// `wanted` is the config's length, and `most` the card's.
    pub fn choose(info: &DeviceInfo, wanted: Option<u16>, most: u16) -> Self {
        let receives = wanted.unwrap_or(DEFAULT_SHARED_RECEIVES).min(most);
        if receives < MIN_SHARED_RECEIVES {
            return Self::default();
        }
        // iWARP ends a connection whose Send finds no receive.
        let general = if info.iwarp { Shape::whole_windows(receives) } else { Shape::general(receives) };
        let must_not_run_out = info.iwarp || (info.resending_fails && wanted.is_none());
        let without_data = must_not_run_out.then(|| Shape::whole_windows_without_data(WHOLE_WINDOW_RECEIVES.min(most)));
        Self { without_data, general: Some(general) }
    }

    /// `None` if the connection needs receives of its own.
    pub fn for_plan(&self, plan: &Plan) -> Option<Shape> {
        [self.without_data, self.general].into_iter().flatten().find(|shape| shape.suits(plan))
    }
}
