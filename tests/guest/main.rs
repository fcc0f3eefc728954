//! Tests that need two NUMA nodes or the KFD driver, or that trace a whole host.

mod numa;
mod rocr;
mod service;
mod whole_host;
