//! Installing what is missing, on Debian or a derivative, and saying what that is.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::as_root;

pub const TOOLS: &str = "target/tools";
const BPF_LINKER: &str = "0.13.0";
/// It must be no older than the LLVM inside rustc.
const LLVM: &str = "22";

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Needs {
    Build,
    Tests,
    Benchmarks,
}

const DEBIAN: [(Needs, &str); 4] = [
    (
        Needs::Tests,
        "g++ libnuma-dev libhsa-runtime-dev libamdhip64-5 libopenmpi-dev openmpi-bin numactl rocminfo sysbench python3 libc-devtools libc6-dbg binutils gdb cppcheck",
    ),
    (Needs::Tests, "qemu-system-x86 bindfs busybox-static cpio kmod xz-utils"),
    (Needs::Tests, "chromium curl golang-go iproute2 openssl prometheus rpm systemd tmux"),
    (Needs::Benchmarks, "coz-profiler debootstrap pigz time"),
];

/// A directory below [`TOOLS`], and what goes in it.
const CONDA: [(Needs, &str, &str); 8] = [
    (Needs::Tests, "glibc-2.28", "sysroot_linux-64=2.28"),
    (Needs::Tests, "glibc-2.39", "sysroot_linux-64=2.39"),
    (Needs::Tests, "rocr", "rocr-runtime=6.3"),
    (Needs::Tests, "old-libgcc", "libgcc"),
    (Needs::Tests, "grpcurl", "grpcurl"),
    (Needs::Tests, "python", "python=3.12 pip"),
    (Needs::Benchmarks, "pytorch", "python=3.12 pytorch-cpu numpy"),
    (Needs::Tests, "linters", "ruff shellcheck"),
];

/// The benchmark's peers come from Debian's newest packages: each program, and its package.
const PEERS: [(&str, &str); 5] = [
    ("bpftrace", "bpftrace"),
    ("perf", "linux-perf"),
    ("uftrace", "uftrace"),
    ("eu-stack", "elfutils"),
    ("gdb", "gdb-minimal"),
];

const PYPI: [&str; 5] = ["grpcio-tools", "perfetto", "mypy", "types-grpcio", "types-protobuf"];

pub fn install(sh: &Shell, needs: Needs) -> Result<()> {
    bpf_linker(sh)?;
    rust_sources(sh)?;
    debian(
        sh,
        DEBIAN.iter().filter(|(need, _)| *need <= needs).flat_map(|(_, names)| names.split(' ')),
    )?;
    CONDA.iter().filter(|(need, ..)| *need <= needs).try_for_each(|(_, directory, packages)| {
        conda(sh, &format!("{TOOLS}/{directory}"), packages)
    })?;
    let python = format!("{TOOLS}/python/bin/python");
    if needs >= Needs::Tests
        && cmd!(sh, "{python} -c 'import grpc_tools, mypy, perfetto'")
            .quiet()
            .ignore_stderr()
            .run()
            .is_err()
    {
        eprintln!("Installing from PyPI into {TOOLS}/python: {}", PYPI.join(" "));
        cmd!(sh, "{python} -m pip install --quiet --root-user-action=ignore {PYPI...}").run()?;
    }
    if needs >= Needs::Benchmarks { peers(sh) } else { Ok(()) }
}

/// Each gets a script in `peers-bin` that runs it on its own libraries.
fn peers(sh: &Shell) -> Result<()> {
    let root = std::fs::canonicalize(sh.current_dir())?.join(TOOLS).join("peers");
    if !PEERS.iter().all(|(program, _)| root.join("usr/bin").join(program).exists()) {
        let packages = PEERS.map(|(_, package)| package).join(",");
        eprintln!("Installing from Debian unstable into {TOOLS}/peers: {packages}");
        let include = format!("--include={packages}");
        as_root(sh, "debootstrap")?
            .args(["--variant=minbase", &include, "sid"])
            .arg(&root)
            .run()?;
    }
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    for (program, _) in PEERS {
        let script = format!("{TOOLS}/peers-bin/{program}");
        let line = format!(
            "exec '{0}/ld-linux-x86-64.so.2' --library-path '{0}' '{1}/usr/bin/{program}' \"$@\"",
            libraries.display(),
            root.display()
        );
        sh.write_file(&script, format!("#!/bin/sh\n{line}\n"))?;
        cmd!(sh, "chmod +x {script}").quiet().run()?;
    }
    Ok(())
}

fn debian<'a>(sh: &Shell, packages: impl Iterator<Item = &'a str>) -> Result<()> {
    let is_installed = |name: &&str| {
        cmd!(sh, "dpkg-query --status {name}")
            .ignore_stderr()
            .read()
            .is_ok_and(|status| status.contains("ok installed"))
    };
    let missing: Vec<_> = packages.filter(|name| !is_installed(name)).collect();
    if !missing.is_empty() {
        eprintln!("Installing from Debian: {}", missing.join(" "));
        update_debian(sh)?;
        let install = as_root(sh, "apt-get")?
            .args(["install", "-qq", "--yes", "--no-install-recommends"])
            .args(&missing);
        install
            .env("DEBIAN_FRONTEND", "noninteractive")
            .run()
            .context("install those packages, or their equivalents, and run this again")?;
    }
    Ok(())
}

/// One unreachable source fails an update that may have fetched all that we need.
pub fn update_debian(sh: &Shell) -> Result<()> {
    Ok(as_root(sh, "apt-get")?.args(["update", "-qq"]).ignore_status().run()?)
}

fn conda(sh: &Shell, directory: &str, packages: &str) -> Result<()> {
    let prefix = std::fs::canonicalize(sh.current_dir())?.join(directory);
    let receipt = prefix.join("installed");
    if sh.read_file(&receipt).ok().as_deref() != Some(packages) {
        eprintln!("Installing from conda-forge into {directory}: {packages}");
        sh.remove_path(&prefix)?;
        let create = cmd!(sh, "micromamba create --quiet --yes --override-channels --channel conda-forge --prefix {prefix}").args(packages.split(' '));
        create.run().context("this needs micromamba; see https://mamba.readthedocs.io")?;
        sh.write_file(receipt, packages)?;
    }
    Ok(())
}

fn bpf_linker(sh: &Shell) -> Result<()> {
    if cmd!(sh, "bpf-linker --version")
        .ignore_stderr()
        .read()
        .is_ok_and(|version| version.contains(BPF_LINKER))
    {
        return Ok(());
    }
    debian(sh, [format!("llvm-{LLVM}-dev").as_str()].into_iter())?;
    eprintln!("Installing from crates.io: bpf-linker {BPF_LINKER}");
    let prefix = format!("/usr/lib/llvm-{LLVM}");
    let feature = format!("llvm-{LLVM}");
    let install = cmd!(
        sh,
        "cargo install bpf-linker --version {BPF_LINKER} --locked --no-default-features --features {feature}"
    );
    let path = format!("{prefix}/bin:{}", sh.var("PATH")?);
    Ok(install
        .env(format!("LLVM_SYS_{LLVM}1_PREFIX"), prefix)
        .env("PATH", path)
        .env_remove("CARGO_TARGET_DIR")
        .run()?)
}

/// The BPF target has no prebuilt `core`.
fn rust_sources(sh: &Shell) -> Result<()> {
    let sources = Path::new(&cmd!(sh, "rustc --print sysroot").read()?).join("lib/rustlib/src");
    if sources.join("rust/library/core").exists() {
        return Ok(());
    }
    eprintln!("Installing with rustup: rust-src");
    if cmd!(sh, "rustup component add rust-src").run().is_err() {
        let version = cmd!(sh, "rustc --version").read()?;
        let directory = format!("{TOOLS}/rust-src");
        conda(
            sh,
            &directory,
            &format!("rust-src={} --no-deps", version.split(' ').nth(1).unwrap_or_default()),
        )?;
        sh.create_dir(&sources)?;
        cmd!(sh, "cp -RL {directory}/lib/rustlib/src/rust {sources}").run()?;
    }
    Ok(())
}
