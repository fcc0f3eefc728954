//! Compiles the workloads. `cargo xtask setup` installs what they need.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=workloads");
    let (out, tools) =
        (env::var("OUT_DIR").unwrap(), format!("{}/../target/tools", env!("CARGO_MANIFEST_DIR")));
    let build = |compiler: &str, source: &str, name: &str, flags: &str| {
        let common = match compiler {
            "rustc" => "--edition 2024 -O -g -Dwarnings",
            _ => "-O2 -g -pthread -Wall -Wextra -Werror -Wno-clobbered",
        };
        let mut command = Command::new(compiler);
        command.args(common.split(' ')).args([
            &format!("workloads/{source}"),
            "-o",
            &format!("{out}/{name}"),
        ]);
        let built =
            command.args(flags.split_terminator(';')).status().is_ok_and(|status| status.success());
        assert!(built, "cannot build the workload {name}; run `cargo xtask setup`");
    };
    build("cc", "stub_hsa.c", "libstub.so", "-shared;-fPIC;-DINIT_STATUS=0");
    build("cc", "stub_hsa.c", "libimpostor.so", "-shared;-fPIC;-DINIT_STATUS=0x1000;-O0");
    let stub = &format!("-L{out};-lstub;-Wl,-rpath,{out}");
    for (name, flags) in [
        ("pthreads", ""),
        ("numa", "-lnuma"),
        ("gpu_job", stub),
        ("loader", ""),
        ("hsa_real", "-lhsa-runtime64"),
        ("hip", "-l:libamdhip64.so.5"),
        ("hangs", ""),
        ("waits", ""),
        ("shapes", "-fopenmp"),
        ("empty_hooks", ""),
        ("contend_mutex", ""),
        ("contend_openmp", "-fopenmp"),
    ] {
        build("cc", &format!("{name}.c"), name, flags);
    }
    build("cc", "shapes.c", "shapes_without_stubs", "-fopenmp;-fno-plt");
    build("cc", "shapes.c", "shapes_static", "-fopenmp;-static");
    build("cc", "pthreads.c", "pthreads_static", "-static;-DNO_OLD_VERSIONS");
    for version in ["2.28", "2.39"] {
        let root = format!("{tools}/glibc-{version}/x86_64-conda-linux-gnu/sysroot");
        let flags = format!(
            "--sysroot={root};-B{root}/usr/lib64;-Wl,-rpath,{root}/lib64,--dynamic-linker={root}/lib64/ld-linux-x86-64.so.2"
        );
        build("cc", "pthreads.c", &format!("pthreads_{version}"), &flags);
    }
    build("mpicc", "ranks.c", "ranks", "");
    build("c++", "contend_std_mutex.cpp", "contend_std_mutex", "");
    build("c++", "contend_shared_mutex.cpp", "contend_shared_mutex", "");
    build("c++", "fragile.cpp", "fragile", &format!("-lnuma;{stub}"));
    build("rustc", "contend_rust.rs", "contend_rust", "");
    println!("cargo::rustc-env=WORKLOADS={out}\ncargo::rustc-env=TOOLS={tools}");
}
