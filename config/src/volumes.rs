//! The `[volumes]` tables.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use tiderace_settings::{Labels, PathState, Rates};
use uuid::Uuid;

use super::error::quoted;
use super::names::{Index, named_tables};
use super::node::{Fields, Node, Value};
use super::pools::{DISK_FILE, check_name_in_pool, folder_in_pool, owner_of_file, volume_of_snapshot};
use super::units::parse_size;
use super::{Backing, CephPool, Pool, Port, RbdImage, Result, Volume, ceph, format_size, labels};

const MAX_VOLUMES: usize = 4096;
const KEYS: [&str; 24] = [
    "file",
    "ram",
    "null",
    "pool",
    "image",
    "reserve",
    "size",
    "format",
    "block_size",
    "physical_block_size",
    "read_only",
    "write_cache",
    "uuid",
    "paths",
    "drain",
    "max_iops",
    "max_bandwidth",
    "vendor",
    "product",
    "serial",
    "naa",
    "designators",
    "nguid",
    "eui64",
];
const DEFAULT_BLOCK_SIZE: u32 = 512;

pub(super) fn read(
    section: Option<&Node>,
    ports: &[Port],
    pools: &[Pool],
    ceph_pools: &[CephPool],
    base_dir: &Path,
    drivers: &[&'static str],
) -> Result<Vec<Volume>> {
    let further_drivers: Vec<_> = drivers.iter().copied().filter(|driver| !KEYS.contains(driver)).collect();
    let keys = [KEYS.as_slice(), &further_drivers].concat();
    let mut volumes = Vec::new();
    let mut uuid_owners = HashMap::new();
    let mut label_owners = HashMap::new();
    let mut path_owners = HashMap::new();
    let port_index = Index::new("port", ports.iter().map(|port| port.name.as_str()));
    let pool_index = Index::new(
        "pool",
        pools.iter().map(|pool| pool.name.as_str()).chain(ceph_pools.iter().map(|pool| pool.name.as_str())),
    );
    let mut image_owners = HashMap::new();
    for table in named_tables(section, "volume", MAX_VOLUMES)? {
        let fields = table.fields(&keys)?;
        let block_size = fields.read("block_size", block_size)?.unwrap_or(DEFAULT_BLOCK_SIZE);
        let drain = fields.is_on("drain")?;
        let volume = Volume {
            name: table.key().to_owned(),
            backing: backing(table, fields, block_size, base_dir, &further_drivers, |name, bytes| {
                let index = pool_index.resolve(name)?;
                check_pooled(table, fields)?;
                match pools.get(index) {
                    Some(pool) => in_folder(table, fields, pool, bytes),
                    None => ceph::backing(table, fields, &ceph_pools[index - pools.len()], bytes),
                }
            })?,
            block_size,
            sets_block_size: fields.get("block_size").is_some(),
            physical_block_size: fields.read("physical_block_size", physical_block_size)?,
            is_raw: fields.read("format", raw_format)?.is_some(),
            read_only: fields.is_on("read_only")?,
            write_cache: fields.get("write_cache").is_none() || fields.is_on("write_cache")?,
            uuid: fields.read("uuid", uuid)?,
            drain,
            paths: with_drains(fields.read("paths", |table| paths(table, &port_index, ports.len()))?, drain, ports),
            labels: labels::labels(fields)?,
            rates: labels::rates(fields)?,
        };
        let at = |key| fields.get(key).unwrap_or(table);
        if let Some(other) = volume.uuid.and_then(|uuid| uuid_owners.insert(uuid, table.key())) {
            return Err(at("uuid").error(format!("volume \"{other}\" has the same uuid; give each its own")));
        }
        for (key, id) in labels::unique_ids(&volume.labels) {
            if let Some(other) = label_owners.insert(id, table.key()).filter(|&other| other != table.key()) {
                return Err(at(key).error(format!("volume \"{other}\" has the same {key}; give each its own")));
            }
        }
        if let Some(pool) = volume.plain_path().and_then(|path| owner_of_file(pools, path)) {
            let fix = "set pool in its place, make a snapshot a LUN by its name, or serve a copy";
            return Err(at("file").error(format!("this file belongs to pool \"{}\"; {fix}", pool.name)));
        }
        if let Some(other) = volume.path().and_then(|path| path_owners.insert(path.to_owned(), table.key())) {
            return Err(at("file").error(same_file(other)));
        }
        if let Some(RbdImage { pool, image, .. }) = volume.rbd() {
            if let Some(other) = image_owners.insert((pool.clone(), image.clone()), table.key()) {
                return Err(at("image").error(format!(
                    "volume \"{other}\" has the same image; keep one volume, and use it in as many LUNs as you need"
                )));
            }
        } else if let Some(image) = fields.get("image") {
            return Err(image.error("this applies only to a volume whose pool is in Ceph; remove it"));
        }
        volumes.push(volume);
    }
    Ok(volumes)
}

pub(super) fn same_file(other_volume: &str) -> String {
    format!("volume \"{other_volume}\" has the same file; keep one volume, and use it in as many LUNs as you need")
}

/// `in_pool` gets the pool's name and the volume's size.
fn backing(
    table: &Node,
    fields: Fields,
    block_size: u32,
    base_dir: &Path,
    further_drivers: &[&'static str],
    in_pool: impl FnOnce(&Node, Option<u64>) -> Result<Backing>,
) -> Result<Backing> {
    let mut sources = ["file", "ram", "null", "pool"].iter().chain(further_drivers).filter_map(|key| fields.get(key));
    let source = sources.next().ok_or_else(|| {
        let further = String::from_iter(further_drivers.iter().map(|driver| format!(", {driver} = \"1GiB\"")));
        table.error(format!(
            "nothing backs this volume; add file = \"disk.img\"{further}, pool = \"NAME\", ram = \"1GiB\" or null = \"1TiB\""
        ))
    })?;
    if let Some(second) = sources.next() {
        let keys = format!("{} and {}", source.key(), second.key());
        let choices = if second.is_flag() { "FILE, --ram and --null" } else { &keys };
        return Err(second.error(format!("a volume has one backing; keep only one of {choices}")));
    }
    if source.key() != "file"
        && let Some(format) = fields.get("format")
    {
        return Err(format.error("this applies only to a file; remove it"));
    }
    if source.key() != "pool"
        && let Some(reserve) = fields.get("reserve")
    {
        return Err(reserve.error("this applies only to a volume in a pool; remove it"));
    }
    let size = |node: &Node| whole_blocks(node, block_size);
    match (source.key(), fields.get("size")) {
        ("pool", _) => in_pool(source, fields.read("size", size)?),
        ("file", _) => Ok(Backing::File { path: path(source, base_dir)?, bytes: fields.read("size", size)? }),
        (_, Some(extra)) => {
            let remove = format!("remove it, since {} takes the size", source.key());
            let fix = if extra.is_flag() { "name one, or use --ram SIZE" } else { &remove };
            Err(extra.error(format!("this applies only to a file; {fix}")))
        }
        ("ram", None) => Ok(Backing::Ram { bytes: size(source)? }),
        (key, None) => match further_drivers.iter().find(|&&driver| driver == key) {
            Some(driver) => Ok(Backing::Other { driver, bytes: size(source)? }),
            None => Ok(Backing::Null { bytes: size(source)? }),
        },
    }
}

fn check_pooled(table: &Node, fields: Fields) -> Result<()> {
    check_name_in_pool(table.key()).map_err(|problem| table.key_error(problem))?;
    if let Some(uuid) = fields.get("uuid") {
        return Err(uuid.error("a pool keeps the uuid of each of its volumes; remove it"));
    }
    Ok(())
}

fn in_folder(table: &Node, fields: Fields, pool: &Pool, bytes: Option<u64>) -> Result<Backing> {
    Ok(Backing::Pooled {
        pool: pool.name.clone(),
        path: folder_in_pool(&pool.dir, table.key()).join(DISK_FILE),
        bytes,
        reserve: fields.is_on("reserve")?,
    })
}

/// Adds a volume for each snapshot that one of these names.
pub(super) fn add_snapshots<'a>(
    volumes: &mut Vec<Volume>,
    names: impl Iterator<Item = &'a Node>,
    ports: &[Port],
) -> Result<()> {
    let mut seen = HashSet::new();
    let images: HashMap<String, RbdImage> =
        volumes.iter().filter_map(|it| Some((it.name.to_ascii_lowercase(), it.rbd()?.clone()))).collect();
    for node in names {
        let Some(name) = node.text().ok().filter(|name| name.contains('@')) else { continue };
        let of = volume_of_snapshot(name).map_err(|problem| node.error(problem))?;
        let in_ceph = images.get(&of.to_ascii_lowercase()).map(|image| image.at(&name[of.len() + 1..]));
        if !seen.insert(name.to_ascii_lowercase()) {
            continue;
        }
        if volumes.len() == MAX_VOLUMES {
            return Err(node.error(format!("too many volumes and snapshots are served; keep at most {MAX_VOLUMES}")));
        }
        volumes.push(Volume {
            name: name.to_owned(),
            backing: in_ceph.map_or(Backing::Snapshot, Backing::Rbd),
            block_size: DEFAULT_BLOCK_SIZE,
            sets_block_size: false,
            physical_block_size: None,
            is_raw: false,
            read_only: true,
            write_cache: true,
            uuid: None,
            paths: with_drains(None, false, ports),
            drain: false,
            labels: Labels::default(),
            rates: Rates::default(),
        });
    }
    Ok(())
}

/// Naming one port as optimized says that the others are not.
fn paths(table: &Node, index: &Index, ports: usize) -> Result<Vec<PathState>> {
    use PathState::{NonOptimized, Optimized, Standby, Unavailable};
    let entries =
        table.entries().map_err(|_| table.error("each state needs its port; write { PORT = \"optimized\" }"))?;
    let mut states = vec![None; ports];
    for entry in entries {
        let port = index.position(entry.key()).ok_or_else(|| {
            let fix = index
                .nearest(entry.key())
                .map_or("add it under [ports]".into(), |name| format!("did you mean \"{name}\"?"));
            entry.key_error(format!("there is no port {}; {fix}", quoted(entry.key())))
        })?;
        let state = entry.parse(|text| {
            match text.to_ascii_lowercase().replace(['-', '_', ' '], "").replace("ised", "ized").as_str() {
                "optimized" => Ok(Optimized),
                "nonoptimized" => Ok(NonOptimized),
                "standby" => Ok(Standby),
                "unavailable" | "inaccessible" => Ok(Unavailable),
                _ => Err("is not a path's state; write optimized, non-optimized, standby or unavailable"),
            }
        })?;
        if states[port].replace(state).is_some() {
            return Err(entry.key_error("this port is given twice; keep one"));
        }
    }
    let unnamed = if states.contains(&Some(Optimized)) { NonOptimized } else { Optimized };
    Ok(states.into_iter().map(|state| state.unwrap_or(unnamed)).collect())
}

/// Hosts are to leave a drained port's paths if they have others, and a drained volume altogether.
fn with_drains(states: Option<Vec<PathState>>, is_drained: bool, ports: &[Port]) -> Vec<PathState> {
    let configured = |index: usize| states.as_ref().map_or(PathState::Optimized, |all| all[index]);
    let optimized = || ports.iter().enumerate().filter(|&(index, _)| configured(index) == PathState::Optimized);
    // Otherwise the paths that are left would rank no higher than the drained ones.
    let promotes = ports.iter().any(|port| port.drain) && optimized().all(|(_, port)| port.drain);
    let state = |(index, port): (usize, &Port)| match configured(index) {
        PathState::Optimized | PathState::NonOptimized if is_drained => PathState::Standby,
        PathState::Optimized if port.drain => PathState::NonOptimized,
        PathState::NonOptimized if promotes && !port.drain => PathState::Optimized,
        state => state,
    };
    let states: Vec<_> = ports.iter().enumerate().map(state).collect();
    if states.iter().all(|&state| state == PathState::Optimized) { Vec::new() } else { states }
}

fn block_size(node: &Node) -> Result<u32> {
    node.parse(|text| match parse_size(text) {
        Ok(512) => Ok(512),
        Ok(4096) => Ok(4096),
        _ => Err("is not a block size; write 512 or 4096"),
    })
}

fn physical_block_size(node: &Node) -> Result<u32> {
    node.parse(|text| match parse_size(text).map(u32::try_from) {
        Ok(Ok(bytes @ (512 | 1024 | 2048 | 4096))) => Ok(bytes),
        _ => Err("is not a physical block size that all hosts accept; write 512, 1024, 2048 or 4096"),
    })
}

fn raw_format(node: &Node) -> Result<()> {
    node.parse(|text| {
        if text.eq_ignore_ascii_case("raw") {
            return Ok(());
        }
        Err("cannot be served; convert the image with `qemu-img convert -O raw`, and write raw")
    })
}

fn whole_blocks(node: &Node, block_size: u32) -> Result<u64> {
    let block_size = u64::from(block_size);
    node.parse(|text| match parse_size(text)? {
        bytes if bytes < block_size => {
            Err(format!("is less than one block of {block_size} bytes; write a size with its unit, such as 256MiB"))
        }
        bytes if !bytes.is_multiple_of(block_size) => Err(format!(
            "is not a multiple of the {block_size}-byte block size; write \"{}\"",
            format_size(bytes.next_multiple_of(block_size))
        )),
        bytes => Ok(bytes),
    })
}

fn uuid(node: &Node) -> Result<Uuid> {
    node.parse(|text| {
        let uuid = Uuid::try_parse(&text.to_ascii_lowercase()).ok().filter(|uuid| !uuid.is_nil() && !uuid.is_max());
        uuid.ok_or("is not a usable UUID; make one with uuidgen, or leave the key out")
    })
}

/// Leaves links and `..` alone: resolving them would touch a disk that may be stuck.
pub(super) fn path(node: &Node, base_dir: &Path) -> Result<PathBuf> {
    let path = match node.value() {
        Value::Path(path) => path.as_path(),
        // With `size`, a guess about stray spaces would create a second, empty disk.
        Value::Text(text) if text.trim() != text => {
            return Err(node.error(format!("{} starts or ends with a space; remove it", quoted(text))));
        }
        _ => Path::new(node.text()?),
    };
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.is_empty() || bytes.contains(&0) {
        return Err(node.error("this is not a path; name a file or a block device"));
    }
    if path.starts_with("~") {
        return Err(node.error("only a shell expands ~; write the full path"));
    }
    std::path::absolute(base_dir.join(path))
        .map_err(|error| node.error(format!("cannot find the working directory: {error}; write the full path")))
}
