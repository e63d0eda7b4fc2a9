//! What a SCSI disk command means.
