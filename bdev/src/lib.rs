//! Volumes: RAM, null and file back ends, and their write fences.
