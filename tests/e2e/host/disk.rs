//! Disks that are too small, or full.
