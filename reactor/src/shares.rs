//! Who holds how much of the pool, and who may have more.
//!
//! The connections of one session, such as the queues of an NVMe controller, have one account.
//!
//! A session or volume may take a buffer while it holds fewer than are still free, and a target while it holds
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
    session: u16,
    epoch: u32,
}

impl Charge {
    #[inline]
    pub fn is_for(&self, payer: Payer, column: usize) -> bool {
        self.payer == payer && self.column == column
    }
}

#[derive(Clone, Copy, Default)]
struct SessionAccount {
    held: [u32; COLUMNS],
    /// Changes when the account gets a new session, which must not inherit its predecessor's stuck writes.
    epoch: u32,
    /// The connection slots that name it.
    members: u32,
}

pub(crate) struct Shares {
    /// By connection slot: an index into `sessions`, which is as long.
    session_of: Vec<u16>,
    sessions: Vec<SessionAccount>,
    /// Accounts without members.
    vacant: Vec<u16>,
    volumes: Vec<[u32; COLUMNS]>,
    /// By target.
    replies: Vec<[u32; COLUMNS]>,
    targets: Vec<[u32; COLUMNS]>,
}

impl Shares {
    pub fn new(accounts: Accounts) -> Self {
        Self {
            session_of: (0..).take(accounts.connections).collect(),
            sessions: vec![SessionAccount { members: 1, ..SessionAccount::default() }; accounts.connections],
            vacant: crate::resident(accounts.connections),
            volumes: vec![[0; COLUMNS]; accounts.volumes],
            replies: vec![[0; COLUMNS]; accounts.targets],
            targets: vec![[0; COLUMNS]; accounts.targets],
        }
    }

    #[inline]
    pub fn charge(&mut self, payer: Payer, column: usize, free: u32, total: u32) -> Option<Charge> {
        let session = self.session_of[usize::from(payer.connection)];
        let account = &mut self.sessions[usize::from(session)];
        let target = &mut self.targets[usize::from(payer.target)];
        let volume = match payer.volume {
            Some(index) => &mut self.volumes[usize::from(index)],
            None => &mut self.replies[usize::from(payer.target)],
        };
        let held = |columns| counted(columns, column, total);
        let of_session = held(&account.held);
        let of_volume = held(volume);
        let within_shares = of_session < free && of_volume < free && held(target) / 2 < free;
        // A stuck volume also fills its hosts' and targets' accounts, and a stalled host its volumes'. Whoever holds
        // little on one of the two is not the cause, and goes on down to a floor. New hosts of a stuck volume look like
        // bystanders too, so their floor is the higher, and leaves room for the other volumes.
        let allowed = if free > total / 4 {
            within_shares || of_volume <= free / 4 || (of_session <= free / 4 && free > total * 3 / 8)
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
        Some(Charge { payer, column, session, epoch: account.epoch })
    }

    #[inline]
    pub fn refund(&mut self, Charge { payer, column, session, epoch }: Charge) {
        let account = &mut self.sessions[usize::from(session)];
        if account.epoch == epoch {
            account.held[column] -= 1;
        }
        match payer.volume {
            Some(index) => self.volumes[usize::from(index)][column] -= 1,
            None => self.replies[usize::from(payer.target)][column] -= 1,
        }
        self.targets[usize::from(payer.target)][column] -= 1;
    }

    /// Whether this connection's session does.
    pub fn holds_any(&self, connection: u16) -> bool {
        self.sessions[usize::from(self.session_of[usize::from(connection)])].held != [0; COLUMNS]
    }

    pub fn connections(&self) -> usize {
        self.session_of.len()
    }

    fn leave_session(&mut self, connection: u16) {
        let session = self.session_of[usize::from(connection)];
        let account = &mut self.sessions[usize::from(session)];
        account.members -= 1;
        if account.members == 0 {
            *account = SessionAccount { epoch: account.epoch.wrapping_add(1), ..SessionAccount::default() };
            self.vacant.push(session);
        }
    }

    fn join_session(&mut self, connection: u16, session: u16) {
        self.session_of[usize::from(connection)] = session;
        self.sessions[usize::from(session)].members += 1;
    }

    pub fn forget_connection(&mut self, connection: u16) {
        self.leave_session(connection);
        let session = self.vacant.pop().expect("there are as many accounts as slots");
        self.join_session(connection, session);
    }

    pub fn share_account(&mut self, connection: u16, with: u16) {
        let session = self.session_of[usize::from(with)];
        if session != self.session_of[usize::from(connection)] {
            self.leave_session(connection);
            self.join_session(connection, session);
        }
    }
}
