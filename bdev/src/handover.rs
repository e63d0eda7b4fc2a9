//! A volume's way to the next process, in an upgrade.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tiderace_handover::{self as handover, Enclosed, Received};
use tiderace_reactor::{Handle, Pages, SharedMemory};

use crate::backends::dispatch::Dispatch;
use crate::backends::ram::Ram;
use crate::backends::rbd;
use crate::memory::Memory;
use crate::{
    DiscardLimits, DiskTraits, Geometry, Histogram, Identity, Kind, Traffic, Volume, VolumeCounters, VolumeInfo,
    VolumeSpec,
};

fn offer_segment<'a>(segment: &'a SharedMemory, enclosed: &mut Enclosed<'a>) -> Result<handover::RamSegment, String> {
    let file = segment.file().ok_or(
        "its memory is in no file, since the limit on open files or on their size was too low when it was made \
         (ulimit -n, ulimit -f); remove it, or raise that and restart",
    )?;
    let pages = match segment.pages() {
        Pages::Hugetlb => handover::Pages::Hugetlb,
        Pages::Transparent => handover::Pages::Transparent,
        Pages::Plain => handover::Pages::Plain,
    };
    Ok(handover::RamSegment { memory: enclosed.add(file), bytes: segment.bytes(), pages })
}

fn map_segment(segment: &handover::RamSegment, received: &mut Received) -> Result<SharedMemory, String> {
    let pages = match segment.pages {
        handover::Pages::Hugetlb => Pages::Hugetlb,
        handover::Pages::Transparent => Pages::Transparent,
        handover::Pages::Plain => Pages::Plain,
    };
    SharedMemory::of_file(received.take(segment.memory)?, segment.bytes, pages)
        .map_err(|error| format!("cannot map its memory: {error}"))
}

fn geometry_of(offered: &handover::Volume) -> Result<Geometry, String> {
    let &handover::Volume { blocks, block_size, physical_block_size, write_granularity: granularity, .. } = offered;
    let is_valid = matches!(block_size, 512 | 4096)
        && [physical_block_size, granularity].iter().all(|size| size.is_power_of_two() && *size >= block_size)
        && blocks.checked_mul(block_size.into()).is_some();
    if !is_valid {
        return Err("its size and block sizes make no sense".into());
    }
    Ok(Geometry { block_size, physical_block_size, granularity, blocks })
}

impl Volume {
    /// An error says why it cannot leave this process.
    pub fn offer<'a>(
        &'a self,
        name: String,
        place: handover::Place,
        enclosed: &mut Enclosed<'a>,
    ) -> Result<handover::Volume, String> {
        let VolumeInfo { identity, kind, geometry, read_only, can_discard, discard_limits, rotational, .. } = self.info;
        let backend = match (&self.dispatch, kind) {
            // A client of the cluster cannot leave its process, so the next opens the image afresh.
            (_, Kind::Other(rbd::DRIVER)) => handover::Backend::Rbd,
            (Dispatch::Channels(_), _) | (_, Kind::Other(_)) => {
                return Err("its back end cannot pass to another process; remove it, or restart".into());
            }
            (Dispatch::Memory(Memory::Null), _) => handover::Backend::Null,
            (Dispatch::Memory(Memory::Ram { ram, .. }), _) => handover::Backend::Ram {
                segments: ram.segments().map(|it| offer_segment(it, enclosed)).collect::<Result<_, _>>()?,
            },
            (Dispatch::File(file), _) => handover::Backend::Disk(handover::OpenDisk {
                file: enclosed.add(file.handle.as_fd()),
                is_device: kind == Kind::Device,
                device: file.traits.device,
                direct: file.traits.direct,
                caches_short_writes: file.traits.caches_short_writes,
                never_blocks: file.traits.never_blocks,
                pollable: file.traits.pollable,
                on_tmpfs: file.traits.in_ram,
                zeroes_in_place: file.traits.zeroes_in_place,
            }),
            (Dispatch::Offline, _) => handover::Backend::Offline { is_device: kind == Kind::Device },
        };
        Ok(handover::Volume {
            name,
            uuid: handover::Uuid::from_bytes(identity.0),
            blocks: geometry.blocks,
            block_size: geometry.block_size,
            physical_block_size: geometry.physical_block_size,
            write_granularity: geometry.granularity,
            read_only,
            rotational,
            can_discard,
            discard_granularity: discard_limits.granularity,
            discard_alignment: discard_limits.alignment,
            discard_max_bytes: discard_limits.max_bytes,
            backend,
            place,
        })
    }

    /// The volume that another process is still serving, for so many `cores` of this one. Nothing of it is changed.
    pub fn take_over(
        offered: &handover::Volume,
        received: &mut Received,
        cores: usize,
        worst_pages: Pages,
    ) -> Result<Self, String> {
        let &handover::Volume { read_only, can_discard, rotational, .. } = offered;
        let identity = Identity(offered.uuid.into_bytes());
        let geometry = geometry_of(offered)?;
        let discard_limits = DiscardLimits {
            granularity: offered.discard_granularity,
            alignment: offered.discard_alignment,
            max_bytes: offered.discard_max_bytes,
        };
        let kind_of = |is_device| if is_device { Kind::Device } else { Kind::File };
        let offline = |kind| {
            Self::offline(VolumeInfo {
                identity,
                kind,
                geometry,
                read_only,
                online: false,
                can_discard,
                discard_limits,
                rotational,
            })
        };
        match &offered.backend {
            handover::Backend::Null => Ok(Self::null(identity, geometry, read_only)),
            handover::Backend::Ram { segments } => {
                let segments = segments.iter().map(|it| map_segment(it, received)).collect::<Result<_, _>>()?;
                let ram = Ram::of_segments(segments, worst_pages).ok_or("it has no memory")?;
                let spec = VolumeSpec { identity, geometry, read_only, cores };
                Self::new("ram", Arc::new(ram), spec).map_err(|error| error.to_string())
            }
            handover::Backend::Disk(disk) => {
                let file = received.take(disk.file)?;
                let traits = DiskTraits {
                    kind: kind_of(disk.is_device),
                    geometry,
                    read_only,
                    direct: disk.direct,
                    caches_short_writes: disk.caches_short_writes,
                    device: disk.device,
                    never_blocks: disk.never_blocks,
                    pollable: disk.pollable,
                    in_ram: disk.on_tmpfs,
                    can_discard,
                    discard_limits,
                    zeroes_in_place: disk.zeroes_in_place,
                    rotational,
                };
                let handle = if disk.is_device { file.into() } else { Handle::file(file, disk.device) };
                Ok(Self::disk(identity, handle, traits, cores))
            }
            &handover::Backend::Offline { is_device } => Ok(offline(kind_of(is_device))),
            handover::Backend::Rbd => Ok(offline(Kind::Other(rbd::DRIVER))),
        }
    }

    /// Adds what is known of its disk's cache. It must have no request.
    pub fn save_disk_state(&self, state: &mut handover::VolumeState) {
        if let Some(disk) = &self.disk {
            state.failed_flushes = disk.failed_syncs.load(SeqCst);
            state.is_flushed = !disk.unflushed.load(SeqCst);
            state.wrote_end = disk.wrote_end.load(SeqCst);
        }
    }

    pub fn restore_disk_state(&self, state: &handover::VolumeState) {
        if let Some(disk) = &self.disk {
            disk.failed_syncs.store(state.failed_flushes, SeqCst);
            disk.unflushed.store(!state.is_flushed, SeqCst);
            disk.wrote_end.store(state.wrote_end, SeqCst);
        }
    }
}

impl From<Traffic> for handover::Traffic {
    fn from(Traffic { reads, writes, read_bytes, written_bytes, latency_ns }: Traffic) -> Self {
        Self { reads, writes, read_bytes, written_bytes, latency_ns }
    }
}

impl From<handover::Traffic> for Traffic {
    fn from(handover::Traffic { reads, writes, read_bytes, written_bytes, latency_ns }: handover::Traffic) -> Self {
        Self { reads, writes, read_bytes, written_bytes, latency_ns }
    }
}

impl From<VolumeCounters> for handover::Counters {
    fn from(VolumeCounters { traffic, flushes, disk_errors, fenced_writes, .. }: VolumeCounters) -> Self {
        Self { traffic: traffic.into(), flushes, disk_errors, fenced_writes }
    }
}

impl From<handover::Counters> for VolumeCounters {
    fn from(handover::Counters { traffic, flushes, disk_errors, fenced_writes }: handover::Counters) -> Self {
        Self { traffic: traffic.into(), flushes, disk_errors, fenced_writes, ..Self::default() }
    }
}

impl From<&Histogram> for handover::Histogram {
    fn from(Histogram { buckets, sum_ns }: &Histogram) -> Self {
        let used = buckets.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        Self { buckets: buckets[..used].to_vec(), sum_ns: *sum_ns }
    }
}

impl From<&handover::Histogram> for Histogram {
    fn from(handover::Histogram { buckets, sum_ns }: &handover::Histogram) -> Self {
        Self { buckets: std::array::from_fn(|bucket| buckets.get(bucket).copied().unwrap_or(0)), sum_ns: *sum_ns }
    }
}
