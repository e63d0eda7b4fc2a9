//! iSCSI, with TCP and iSER data movers.
