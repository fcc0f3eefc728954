//! Builds the probes, which the library embeds.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() -> std::io::Result<()> {
    for input in ["ebpf/src", "ebpf/Cargo.toml", "ebpf/Cargo.lock", "ebpf/.cargo", "common/src"] {
        println!("cargo::rerun-if-changed=../rocprofsys-{input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo.args(["build", "--release", "--locked", "--target-dir"]).arg(out.join("ebpf"));
    // The host build's flags and wrappers do not suit the BPF target.
    for name in
        ["CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER", "CARGO_INCREMENTAL"]
    {
        cargo.env_remove(name);
    }
    let status = cargo.env("RUSTC_BOOTSTRAP", "1").current_dir("../rocprofsys-ebpf").status()?;
    assert!(
        status.success(),
        "the probes did not build. They need bpf-linker and rust-src: run `cargo xtask setup`."
    );
    fs::copy(out.join("ebpf/bpfel-unknown-none/release/probes"), out.join("probes.o")).map(drop)
}
