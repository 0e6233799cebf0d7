//! From a job's source to a local tree.

pub mod cache;
pub mod origin;
pub mod tree;
pub mod upload;
pub mod url;
