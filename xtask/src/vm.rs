//! Running the tests in QEMU, for what a build host lacks: older kernels, two NUMA nodes, the KFD
//! driver, and a whole host that is safe to trace. The guest sees this host's files, read-only.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::setup::{TOOLS, update_debian};
use crate::test_binary;

/// Each series, and the Debian package that depends on its newest kernel.
const KERNELS: [(&str, &str); 2] =
    [("6.1", "linux-image-amd64"), ("6.12", "linux-image-6.12-amd64")];
const MODULES: [&str; 6] = ["virtio_pci", "9pnet_virtio", "9p", "overlay", "fuse", "amdgpu"];
/// The host's tests that depend most on the kernel. Emulation makes the others slow to repeat.
const QUICK_TESTS: [&str; 9] = [
    "every_lock_call",
    "numa_calls",
    "children_are_probed",
    "a_setuid_exec",
    "each_kind_of_wait",
    "an_old_deadlock",
    "a_spinning_wait",
    "run_misses_no_call",
    "many_sessions",
];
const PASSED: &str = "rocprofsys-guest-verdict: 0";

#[derive(clap::Args, Default)]
pub struct Options {
    /// Only this kernel series, such as 6.1
    #[arg(long)]
    kernel: Option<String>,
    /// Run every end-to-end test, not just those that depend most on the kernel
    #[arg(long)]
    all: bool,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    crate::package::build(sh)?;
    let e2e = test_binary(sh, "e2e")?;
    let guest = test_binary(sh, "guest")?;
    let filters = options.filters.join(" ");
    let chosen =
        if options.all || !filters.is_empty() { filters.clone() } else { QUICK_TESTS.join(" ") };
    let cycles = sh.var("ROCPROFSYS_CYCLES").unwrap_or("8".into());
    let script = format!(
        "export ROCPROFSYS_CYCLES={cycles}\n'{guest}' --color never --test-threads 1 {filters} && '{e2e}' --color never --test-threads 1 {chosen}\n"
    );
    let kernels = KERNELS
        .iter()
        .filter(|(series, _)| options.kernel.as_ref().is_none_or(|wanted| wanted == series));
    let kernels: Vec<_> = kernels
        .map(|(series, package)| unpack_kernel(sh, series, package))
        .collect::<Result<_>>()?;
    ensure!(!kernels.is_empty(), "the kernel series are 6.1 and 6.12");
    let boots = std::thread::scope(|scope| {
        let guests: Vec<_> =
            kernels.iter().map(|kernel| scope.spawn(|| boot(kernel, &script))).collect();
        Vec::from_iter(
            guests.into_iter().map(|guest| guest.join().expect("booting does not panic")),
        )
    });
    boots.into_iter().collect()
}

/// Unpacks a kernel without installing it, with a root file system that loads its modules.
fn unpack_kernel(sh: &Shell, series: &str, package: &str) -> Result<PathBuf> {
    let directory = sh.current_dir().join(TOOLS).join(format!("linux-{series}"));
    if directory.join("vmlinuz").exists() {
        return Ok(directory);
    }
    update_debian(sh)?;
    let dependencies = cmd!(sh, "apt-cache depends --important {package}").read()?;
    let image = dependencies
        .split_whitespace()
        .find(|word| word.starts_with(&format!("linux-image-{series}.")));
    let image = image.with_context(|| {
        format!("{package} is not Linux {series}; the guests need Debian 12's packages")
    })?;
    eprintln!("Unpacking from Debian into {TOOLS}: {image}");
    let scratch = sh.create_temp_dir()?;
    let release = &image["linux-image-".len()..];
    let _inside = sh.push_dir(scratch.path());
    cmd!(sh, "apt-get download -qq {image}").ignore_stderr().run()?;
    let archive = sh.read_dir(".")?.remove(0);
    cmd!(sh, "dpkg-deb --extract {archive} .").run()?;
    if !sh.path_exists("lib") {
        cmd!(sh, "ln -s usr/lib lib").run()?;
    }
    cmd!(sh, "/sbin/depmod --basedir . {release}").run()?;
    let needed = cmd!(
        sh,
        "/sbin/modprobe --dirname . --set-version {release} --show-depends --all {MODULES...}"
    )
    .read()?;
    let mut loaded = Vec::new();
    for path in needed.lines().filter_map(|line| line.strip_prefix("insmod ")?.split(' ').next()) {
        if !loaded.contains(&path) {
            let code = cmd!(sh, "xz --decompress --force --stdout {path}").output()?.stdout;
            sh.write_file(directory.join(format!("root/modules/{:03}.ko", loaded.len())), code)?;
            loaded.push(path);
        }
    }
    sh.copy_file("/bin/busybox", directory.join("root/busybox"))?;
    sh.copy_file(format!("boot/vmlinuz-{release}"), directory.join("vmlinuz"))?;
    Ok(directory)
}

fn boot(kernel: &Path, script: &str) -> Result<()> {
    let sh = Shell::new()?;
    let name = kernel.file_name().unwrap_or_default().display();
    sh.change_dir(kernel.join("root"));
    sh.write_file("init", include_str!("guest-init.sh"))?;
    sh.write_file("tests", script)?;
    cmd!(sh, "sh -c 'chmod +x init && find . | cpio --quiet --create --format newc > ../initrd'")
        .quiet()
        .run()?;
    sh.change_dir(kernel);
    eprintln!("Testing on {name}; its console is in {}", kernel.join("console").display());
    // With a thread for each CPU, QEMU 7 can run stale code after the kernel has patched itself,
    // as it does at each attach, and the guest panics or spins on a stray int3.
    let machine = "-machine q35 -accel tcg,thread=single -cpu max -smp 2,sockets=2 -m 4G -nic none -display none -serial file:console -no-reboot \
        -object memory-backend-ram,id=m0,size=2G -numa node,memdev=m0,cpus=0 -object memory-backend-ram,id=m1,size=2G -numa node,memdev=m1,cpus=1 \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap -kernel vmlinuz -initrd initrd";
    let append = "console=ttyS0 quiet panic=-1 oops=panic systemd.unit=rocprofsys-tests.service systemd.show_status=0 preempt=full mitigations=off numa_balancing=disable";
    let ran = cmd!(sh, "timeout 3600 qemu-system-x86_64 -append {append}")
        .args(machine.split_whitespace())
        .quiet()
        .ignore_status()
        .output()?;
    let console = String::from_utf8_lossy(&sh.read_binary_file("console")?).replace('\r', "");
    println!("{name}:\n{console}");
    ensure!(
        console.lines().any(|line| line == PASSED),
        "the tests on {name} failed, or it gave no verdict. QEMU said: {}",
        String::from_utf8_lossy(&ran.stderr)
    );
    ensure!(
        !["Kernel panic", "BUG:", "WARNING:"].iter().any(|sign| console.contains(sign)),
        "the kernel {name} panicked or warned"
    );
    Ok(())
}
