//! The Identify command.

use tiderace_bdev::{DiscardBlocks, Labels, VolumeInfo};
use tiderace_reactor::{narrow, wide};
use zerocopy::{FromZeros, IntoBytes};

use super::{Controller, Subsystem, Transport, VERSION, events, temperature};
use crate::wire::identify::{
    IDENTIFY_BYTES, IdController, IdNamespace, Identify, NamespaceDescriptor, NamespaceList, anacap, cmic, cns,
    cntrltype, cqes, ctratt, dlfeat, frmw, fuses, lpa, nmic, nsattr, nsfeat, ocfs, oncs, rescap, sgls, sqes, vwc,
};
use crate::wire::{space_padded, zero_padded};
use crate::{
    COMMAND_BYTES, Command, Completion, ErrorLog, MAX_FUSED_BYTES, MAX_NSID, MAX_TRANSFER_BYTES, Namespace, Status,
    ranges,
};

pub(super) const FIRMWARE: &str = env!("CARGO_PKG_VERSION");

fn exponent(power_of_two: u32) -> u8 {
    u8::try_from(power_of_two.trailing_zeros()).unwrap_or(u8::MAX)
}

fn nguid(info: &VolumeInfo, labels: &Labels) -> [u8; 16] {
    labels.nguid.unwrap_or(info.identity.0)
}

/// The largest power of two that divides `blocks` and fits a field of 16 bits, less one.
fn power_of_two_field(blocks: u32) -> u16 {
    u16::try_from((1u64 << blocks.trailing_zeros()) - 1).unwrap_or(u16::MAX)
}

fn npdg(discard: DiscardBlocks) -> u16 {
    u16::try_from(discard.granularity - 1).unwrap_or_else(|_| power_of_two_field(discard.granularity))
}

/// NVMe counts alignment from block 0. Units that start elsewhere get one that the start of each of them has.
fn npda(discard: DiscardBlocks) -> u16 {
    match discard.alignment {
        None | Some(0) => npdg(discard),
        Some(first) => power_of_two_field(first | discard.granularity),
    }
}

fn describe_namespace(namespace: Namespace, info: &VolumeInfo, labels: &Labels) -> IdNamespace {
    let geometry = info.geometry;
    let blocks_less_one = |bytes: u32| u16::try_from(bytes / geometry.block_size - 1).unwrap_or(0);
    let mut data = IdNamespace::new_zeroed();
    data.nsze.set(geometry.blocks);
    data.ncap.set(geometry.blocks);
    data.nuse.set(geometry.blocks);
    data.nsfeat = nsfeat::NSABP | nsfeat::OPTPERF;
    data.nmic = nmic::SHARED;
    data.rescap = rescap::PERSIST_THROUGH_POWER_LOSS | rescap::ALL_SIX_TYPES | rescap::IGNORE_EXISTING_KEY;
    if info.can_discard {
        data.dlfeat = dlfeat::READS_ZEROES | dlfeat::WRITE_ZEROES_DEALLOCATES;
    }
    data.nacwu.set(blocks_less_one(MAX_FUSED_BYTES));
    data.nvmcap.set(u128::from(geometry.bytes()));
    let granularity = blocks_less_one(geometry.granularity);
    data.npwg.set(granularity);
    data.npwa.set(granularity);
    data.nows.set(granularity);
    let discard = info.discard_limits.in_blocks(geometry);
    data.npdg.set(npdg(discard));
    data.npda.set(npda(discard));
    data.mssrl.set(ranges::longest_source(geometry));
    data.mcl.set(ranges::MAX_COPY_BYTES / geometry.block_size);
    data.msrc = ranges::MAX_SOURCES - 1;
    data.anagrpid.set(namespace.id);
    if namespace.read_only {
        data.nsattr = nsattr::WRITE_PROTECTED;
    }
    data.nguid = nguid(info, labels);
    data.eui64 = labels.eui64.unwrap_or_default();
    data.lbaf[0].lbads = exponent(geometry.block_size);
    data
}

/// An identifier that is all zeroes is left out.
fn namespace_descriptors(info: &VolumeInfo, labels: &Labels) -> Vec<u8> {
    let mut list: Vec<u8> = Vec::new();
    let mut add = |descriptor: NamespaceDescriptor, identifier: &[u8]| {
        if identifier.iter().any(|&byte| byte != 0) {
            list.extend_from_slice(descriptor.as_bytes());
            list.extend_from_slice(identifier);
        }
    };
    add(NamespaceDescriptor::NGUID, &nguid(info, labels));
    add(NamespaceDescriptor::UUID, &info.identity.0);
    if let Some(eui64) = &labels.eui64 {
        add(NamespaceDescriptor::EUI64, eui64);
    }
    list.resize(IDENTIFY_BYTES, 0);
    list
}

impl Controller {
    pub(super) fn identify(
        &mut self,
        command: &Command,
        host_bytes: u32,
        all: &impl Subsystem,
    ) -> Result<Vec<u8>, Status> {
        /// No NSID can follow this one, or the one above it.
        const END_OF_NSIDS: u32 = 0xffff_fffe;
        if wide(host_bytes) != IDENTIFY_BYTES {
            return Err(Status::SGL_LENGTH_INVALID);
        }
        let structure = command.dwords::<Identify>().cns;
        let nsid = command.nsid.get();
        // One whose disk has never been seen has no size to report, and is inactive until then.
        let is_active = |namespace: Namespace| all.volume(namespace.volume).geometry.blocks > 0;
        let namespace = self.namespaces.get(nsid).filter(|&namespace| is_active(namespace));
        let data = match (structure, namespace) {
            (cns::CONTROLLER, _) => self.describe().as_bytes().to_vec(),
            _ if self.is_discovery() => return Err(Status::INVALID_FIELD),
            (cns::NAMESPACE, Some(namespace)) => {
                let labels = &all.policy(namespace.volume).labels;
                describe_namespace(namespace, &all.volume(namespace.volume), labels).as_bytes().to_vec()
            }
            (cns::NAMESPACE, None) if (1..=MAX_NSID).contains(&nsid) => vec![0; IDENTIFY_BYTES],
            (cns::ACTIVE_NAMESPACES, _) if nsid < END_OF_NSIDS => {
                let nsids = self.list_namespaces(nsid, NamespaceList::CAPACITY, is_active);
                NamespaceList::new(nsids).as_bytes().to_vec()
            }
            (cns::NAMESPACE_DESCRIPTORS, Some(namespace)) => {
                namespace_descriptors(&all.volume(namespace.volume), &all.policy(namespace.volume).labels)
            }
            (cns::NAMESPACE | cns::ACTIVE_NAMESPACES | cns::NAMESPACE_DESCRIPTORS, _) => {
                return Err(Status::INVALID_NAMESPACE);
            }
            _ => return Err(Status::INVALID_FIELD),
        };
        if matches!(structure, cns::NAMESPACE | cns::NAMESPACE_DESCRIPTORS) {
            self.identified(nsid);
        }
        Ok(data)
    }

    fn describe(&self) -> IdController {
        let mut data = IdController::new_zeroed();
        data.sn = space_padded(&self.subsystem_labels.serial);
        data.mn = space_padded(&self.subsystem_labels.model);
        data.fr = space_padded(FIRMWARE);
        data.mdts = exponent(MAX_TRANSFER_BYTES / IdController::PAGE_BYTES);
        data.cntlid.set(self.id);
        data.ver.set(VERSION);
        data.oaes.set(self.supported_notices());
        data.ctratt.set(ctratt::HOST_ID_128_BITS);
        data.aerl = events::MAX_REQUESTS - 1;
        data.lpa = lpa::EXTENDED_DATA;
        data.kas.set(1);
        data.sqes = sqes::ONLY_64_BYTES;
        data.cqes = cqes::ONLY_16_BYTES;
        data.maxcmd.set(self.fabric.max_entries);
        let descriptor = match self.fabric.transport {
            Transport::Rdma => sgls::KEYED_DATA_BLOCK,
            Transport::Tcp => sgls::TRANSPORT_DATA_BLOCK,
        };
        data.sgls.set(sgls::SUPPORTED | sgls::OFFSETS | descriptor);
        data.subnqn = zero_padded(self.nqn.as_bytes());
        data.msdbd = 1;
        if self.is_discovery() {
            data.cntrltype = cntrltype::DISCOVERY;
        } else {
            self.describe_io(&mut data);
        }
        data
    }

    /// Adds what an I/O controller has, and a discovery controller has not.
    fn describe_io(&self, data: &mut IdController) {
        /// SPDK waits this long for a path that is inaccessible.
        const ANA_TRANSITION_SECONDS: u8 = 255;
        data.cmic = cmic::MULTIPLE_PORTS | cmic::MULTIPLE_CONTROLLERS | cmic::ANA_REPORTING;
        data.cntrltype = cntrltype::IO;
        data.acl = Self::MAX_ABORTS - 1;
        data.frmw = frmw::ONE_SLOT | frmw::FIRST_SLOT_READ_ONLY;
        data.lpa |= lpa::HEALTH_PER_NAMESPACE | lpa::COMMAND_EFFECTS_LOG;
        data.elpe = ErrorLog::ENTRIES - 1;
        data.wctemp.set(temperature::WARNING_KELVIN);
        data.cctemp.set(temperature::CRITICAL_KELVIN);
        data.anatt = ANA_TRANSITION_SECONDS;
        data.anacap = anacap::OPTIMIZED | anacap::NON_OPTIMIZED | anacap::INACCESSIBLE | anacap::FIXED_GROUP_IDS;
        data.anagrpmax.set(MAX_NSID);
        data.nanagrpid.set(self.most_namespaces);
        data.nn.set(MAX_NSID);
        data.oncs.set(oncs::COMPARE | oncs::DATASET_MANAGEMENT | oncs::WRITE_ZEROES | oncs::RESERVATIONS | oncs::COPY);
        data.fuses.set(fuses::COMPARE_AND_WRITE);
        // Even with RAM alone. A host asks once, and would never flush a file that is added later.
        data.vwc = vwc::PRESENT | vwc::NO_FLUSH_OF_ALL_NAMESPACES;
        data.ocfs.set(ocfs::FORMAT_0);
        data.mnan.set(self.most_namespaces);
        data.ioccsz.set((narrow(COMMAND_BYTES) + self.fabric.capsule_data_bytes) / IdController::CAPSULE_UNIT_BYTES);
        data.iorcsz.set(narrow(Completion::BYTES) / IdController::CAPSULE_UNIT_BYTES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_start_of_each_unit_of_discard_has_the_preferred_alignment() {
        for (granularity, alignment, fields) in [
            (1, None, (0, 0)),
            (384, Some(0), (383, 383)),
            (384, Some(256), (383, 127)),
            (128, Some(65), (127, 0)),
            (1 << 21, Some(0), (u16::MAX, u16::MAX)),
            (3 << 15, Some(0), (32767, 32767)),
        ] {
            let discard = DiscardBlocks { granularity, alignment, max: u32::MAX };
            assert_eq!((npdg(discard), npda(discard)), fields, "{discard:?}");
        }
    }
}
