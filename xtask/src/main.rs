//! The project's chores. Run them as `cargo xtask COMMAND`.

mod fuzz;
mod package;
mod setup;
mod vm;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::Result;
use clap::Parser;
use setup::Needs;
use xshell::{Cmd, Shell, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what building and testing need
    Setup,
    /// Build rocprofsysd and rocprofsysctl into target/release
    Build,
    /// Build, then trace a program with an embedded daemon and print the report
    Run {
        /// The program and its arguments. Options of `rocprofsysctl run` may come first.
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        program: Vec<OsString>,
    },
    /// Run the unit and end-to-end tests on this host, then in the guests
    Test {
        /// Leave out the guests
        #[arg(long)]
        host_only: bool,
    },
    /// Run the end-to-end tests in QEMU guests
    Vm(vm::Options),
    /// Build a .deb, an .rpm and a tarball into target/package
    Package,
    /// Check formatting and lints, with warnings denied
    Lint,
    /// Fuzz our parsers. What crashes them is left in target/fuzz.
    Fuzz {
        target: fuzz::Target,
        #[arg(long, default_value_t = 600)]
        seconds: u32,
    },
    /// Measure our costs beside the peers'
    Bench {
        /// The rows to measure, such as per-call; all by default
        rows: Vec<String>,
    },
}

fn main() -> Result<()> {
    // `cargo run` describes this package in the environment. A build script that watches those
    // variables would rebuild whenever cargo is run from here and then from a shell.
    for (name, _) in std::env::vars_os().filter(|(name, _)| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
    }) {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::remove_var(name) };
    }
    let sh = &Shell::new()?;
    let caller_directory = sh.current_dir();
    sh.change_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    // The tests look for the binaries there.
    sh.set_var("CARGO_TARGET_DIR", std::fs::canonicalize(sh.current_dir())?.join("target"));
    match Task::parse() {
        Task::Setup => setup::install(sh, Needs::Tests),
        Task::Build => build(sh, Needs::Build),
        Task::Run { program } => {
            build(sh, Needs::Build)?;
            let user =
                format!("--user={}:{}", cmd!(sh, "id -u").read()?, cmd!(sh, "id -g").read()?);
            let binary = sh.current_dir().join("target/release/rocprofsysctl");
            let mut command = std::process::Command::from(
                as_root(sh, binary)?.arg("run").arg(user).args(program),
            );
            Err(command.current_dir(caller_directory).exec().into())
        }
        Task::Test { host_only } => {
            build(sh, Needs::Tests)?;
            cmd!(sh, "cargo test --locked --workspace --lib").run()?;
            as_root(sh, test_binary(sh, "e2e")?)?.run()?;
            if host_only { Ok(()) } else { vm::run(sh, &vm::Options::default()) }
        }
        Task::Vm(options) => build(sh, Needs::Tests).and_then(|()| vm::run(sh, &options)),
        Task::Package => setup::install(sh, Needs::Tests).and_then(|()| package::build(sh)),
        Task::Lint => lint(sh),
        Task::Fuzz { target, seconds } => {
            setup::install(sh, Needs::Tests).and_then(|()| fuzz::run(sh, target, seconds))
        }
        Task::Bench { rows } => {
            build(sh, Needs::Benchmarks)?;
            cmd!(sh, "cargo build --locked --release --package rocprofsys-tests --example bench")
                .run()?;
            let peers = sh.current_dir().join(setup::TOOLS).join("peers-bin");
            let path = format!("PATH={}:{}", peers.display(), sh.var("PATH")?);
            Ok(as_root(sh, "env")?
                .args([&path, "target/release/examples/bench"])
                .args(rows)
                .run()?)
        }
    }
}

fn build(sh: &Shell, needs: Needs) -> Result<()> {
    setup::install(sh, needs)?;
    Ok(cmd!(sh, "cargo build --locked --release --package rocprofsys-daemon").run()?)
}

/// Builds one of the test programs, and gives its path.
fn test_binary(sh: &Shell, name: &str) -> Result<String> {
    let messages = cmd!(sh, "cargo test --locked --package rocprofsys-tests --test {name} --no-run --message-format json-render-diagnostics").read()?;
    let mut artifacts = messages.lines().flat_map(serde_json::from_str::<serde_json::Value>);
    let path = artifacts.find_map(|artifact| Some(artifact["executable"].as_str()?.to_owned()));
    path.ok_or_else(|| anyhow::anyhow!("cargo built no test named {name}"))
}

fn lint(sh: &Shell) -> Result<()> {
    setup::install(sh, Needs::Tests)?;
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "rustfmt --check --edition 2024 tests/workloads/contend_rust.rs").run()?;
    cmd!(sh, "cargo clippy --locked --workspace --all-targets --all-features -- -D warnings")
        .run()?;
    let ruff = format!("{}/linters/bin/ruff", setup::TOOLS);
    cmd!(sh, "{ruff} check --no-cache --select E,F,ANN,B --line-length 100 .").run()?;
    let python = format!("{}/python/bin/python", setup::TOOLS);
    let stubs = sh.create_temp_dir()?;
    let stubs = stubs.path();
    let schemas = sh.read_dir("proto/rocprofsys/v1")?;
    let include = sh.current_dir().join("proto");
    cmd!(sh, "{python} -m grpc_tools.protoc -I {include} --python_out={stubs} --pyi_out={stubs} --grpc_python_out={stubs} {schemas...}").run()?;
    cmd!(sh, "{python} -m mypy --cache-dir={stubs}/cache --namespace-packages --disallow-untyped-defs --follow-imports=silent docs/client.py").env("MYPYPATH", stubs).run()?;
    let shellcheck = format!("{}/linters/bin/shellcheck", setup::TOOLS);
    cmd!(sh, "{shellcheck} --shell bash .ci/run xtask/src/guest-init.sh").run()?;
    // The workloads switch fibers on purpose.
    let fibers = ["get", "make", "swap"].map(|verb| format!("--suppress={verb}contextCalled"));
    cmd!(sh, "cppcheck --quiet --error-exitcode=1 --enable=portability {fibers...} --library=posix,gnu tests/workloads").run()?;
    let _probes = sh.push_dir("rocprofsys-ebpf");
    cmd!(sh, "cargo fmt --check").run()?;
    Ok(cmd!(sh, "cargo clippy --locked --release -- -D warnings")
        .env("RUSTC_BOOTSTRAP", "1")
        .run()?)
}

fn as_root(sh: &Shell, program: impl Into<OsString>) -> Result<Cmd<'_>> {
    let is_root = cmd!(sh, "id -u").read()? == "0";
    Ok(if is_root {
        sh.cmd(program.into())
    } else {
        sh.cmd("sudo").arg("--preserve-env").arg(program.into())
    })
}
