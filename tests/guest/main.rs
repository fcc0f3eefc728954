//! Tests that need two NUMA nodes or the KFD driver, that trace a whole host, or that stall a
//! file system.

mod fuse;
mod numa;
mod rocr;
mod service;
mod whole_host;
