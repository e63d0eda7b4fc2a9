//! Who holds how much of the pool, and who may have more.
//!
//! A connection or volume may take a buffer while it holds fewer than are still free, and a target while it holds
//! fewer than twice that. So the first to stall keeps half of the pool at most, the next half of the rest, and so on,
//! without any share being fixed in advance. The last quarter goes only to volumes that hold next to nothing.

/// How many of each kind of owner a pool must tell apart.
#[derive(Clone, Copy)]
pub struct Accounts {
    pub connections: usize,
    pub volumes: usize,
    pub targets: usize,
}

/// The owners that a buffer counts against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Payer {
    pub connection: u16,
    pub target: u16,
    /// `None` for a reply that no disk can hold up. A peer still can, so a target's replies count as one more volume.
    pub volume: Option<u16>,
}

/// Holdings are counted apart for each size of buffer, and for data that was and was not asked for.
pub(crate) const COLUMNS: usize = 4;

/// Each size has two columns side by side. The second is for data that is already arriving.
#[inline]
pub(crate) fn column_of(size: usize, arriving: bool) -> usize {
    size * 2 + if arriving { 1 } else { 0 }
}

/// What an owner holds of one size, as far as that counts against a request in `column`.
///
/// Both kinds of data count, or a stuck owner would keep half the pool of one kind and half the rest of the other. But
/// data that was asked for may be behind arriving data, so up to the size of its reserve that counts only itself.
#[inline]
fn counted(held: &[u32; COLUMNS], column: usize, total: u32) -> u32 {
    let arriving = column % 2 == 1;
    if arriving && held[column] < total.div_ceil(8) { held[column] } else { held[column] + held[column ^ 1] }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Charge {
    payer: Payer,
    column: usize,
    epoch: u32,
}

#[derive(Clone, Copy, Default)]
struct ConnectionAccount {
    held: [u32; COLUMNS],
    /// Changes when the slot gets a new connection, which must not inherit its predecessor's stuck writes.
    epoch: u32,
}

pub(crate) struct Shares {
    connections: Vec<ConnectionAccount>,
    volumes: Vec<[u32; COLUMNS]>,
    /// By target.
    replies: Vec<[u32; COLUMNS]>,
    targets: Vec<[u32; COLUMNS]>,
}

impl Shares {
    pub fn new(accounts: Accounts) -> Self {
        Self {
            connections: vec![ConnectionAccount::default(); accounts.connections],
            volumes: vec![[0; COLUMNS]; accounts.volumes],
            replies: vec![[0; COLUMNS]; accounts.targets],
            targets: vec![[0; COLUMNS]; accounts.targets],
        }
    }

    #[inline]
    pub fn charge(&mut self, payer: Payer, column: usize, free: u32, total: u32) -> Option<Charge> {
        let account = &mut self.connections[usize::from(payer.connection)];
        let target = &mut self.targets[usize::from(payer.target)];
        let volume = match payer.volume {
            Some(index) => &mut self.volumes[usize::from(index)],
            None => &mut self.replies[usize::from(payer.target)],
        };
        let held = |columns| counted(columns, column, total);
        let of_connection = held(&account.held);
        let of_volume = held(volume);
        let within_shares = of_connection < free && of_volume < free && held(target) / 2 < free;
        // A stuck volume also fills its hosts' and targets' accounts, and a stalled host its volumes'. Whoever holds
        // little on one of the two is not the cause, and goes on down to a floor. New hosts of a stuck volume look like
        // bystanders too, so their floor is the higher, and leaves room for the other volumes.
        let allowed = if free > total / 4 {
            within_shares || of_volume <= free / 4 || (of_connection <= free / 4 && free > total * 3 / 8)
        } else {
            // Halving alone would let three stuck volumes take all.
            of_volume <= free / 64 && (within_shares || free > total * 3 / 16)
        };
        if !allowed {
            return None;
        }
        account.held[column] += 1;
        volume[column] += 1;
        target[column] += 1;
        Some(Charge { payer, column, epoch: account.epoch })
    }

    #[inline]
    pub fn refund(&mut self, Charge { payer, column, epoch }: Charge) {
        let account = &mut self.connections[usize::from(payer.connection)];
        if account.epoch == epoch {
            account.held[column] -= 1;
        }
        match payer.volume {
            Some(index) => self.volumes[usize::from(index)][column] -= 1,
            None => self.replies[usize::from(payer.target)][column] -= 1,
        }
        self.targets[usize::from(payer.target)][column] -= 1;
    }

    pub fn holds_any(&self, connection: u16) -> bool {
        self.connections[usize::from(connection)].held != [0; COLUMNS]
    }

    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    pub fn forget_connection(&mut self, connection: u16) {
        let account = &mut self.connections[usize::from(connection)];
        *account = ConnectionAccount { held: [0; COLUMNS], epoch: account.epoch.wrapping_add(1) };
    }
}
