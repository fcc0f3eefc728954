//! Names the cause of a hung or slow job on a GPU node, without restarting it.
//!
//! Data moves one way: the [`catalog`] says what can be traced, [`target`] finds it in a process,
//! [`probe`] puts it in the kernel, and a [`session`] writes a [`recording`]. An [`analysis`] is a
//! pure function of a recording, which [`export`], the [`server`] and [`ctl`] then present.

pub mod agent;
pub mod analysis;
pub mod catalog;
pub mod config;
pub mod ctl;
pub mod export;
mod mount;
pub mod probe;
pub mod program;
pub mod recording;
pub mod refusal;
pub mod server;
pub mod session;
pub mod target;
pub mod text;
