//! Parts of a cluster on one machine: private networks, cgroups and certificates.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::UnshareFlags;
use tempfile::TempDir;

use crate::{Workload, eventually, shell, workload};

/// Moves this thread, and all that it starts from now on, to a network with only a loopback.
pub fn enter_private_network() {
    // SAFETY: only unsharing the descriptor table is unsound, and this does not.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
    shell("ip link set lo up");
}

/// A cgroup of our own, removed with all below it. Declare it before the processes in it.
pub struct Cgroup {
    directory: PathBuf,
    /// As `/proc/PID/cgroup` spells it.
    pub path: String,
}

impl Cgroup {
    pub fn create() -> Self {
        let mount = PathBuf::from(
            shell("findmnt --noheadings --first-only --types cgroup2 --output TARGET").trim(),
        );
        let directory =
            tempfile::Builder::new().prefix("rocprofsys-test-").tempdir_in(&mount).unwrap().keep();
        Self { path: format!("/{}", directory.strip_prefix(mount).unwrap().display()), directory }
    }

    pub fn add(&self, below: &str, pid: u32) {
        fs::create_dir_all(self.directory.join(below)).unwrap();
        fs::write(self.directory.join(below).join("cgroup.procs"), pid.to_string()).unwrap();
    }

    /// A rank of Slurm job 7 on a made-up host, behaving as `hangs rank` is told to.
    pub fn rank(&self, host: &str, rank: usize, behaviour: &str) -> Workload {
        let mut job = Workload::spawn(
            workload(&format!("hangs rank {behaviour}")).env("SLURM_PROCID", rank.to_string()),
        );
        self.add(&format!("{host}/slurmstepd.scope/job_7/step_0/user/task_{rank}"), job.pid());
        job.step();
        job
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let mut remove = std::process::Command::new("find");
        remove
            .arg(&self.directory)
            .args(["-depth", "-type", "d", "-delete"])
            .stderr(std::process::Stdio::null());
        eventually("the cgroup to empty", || remove.status().unwrap().success().then_some(()));
    }
}

/// A certificate authority, made with the commands in docs/cluster.md.
pub struct Authority(TempDir);

const NEW_KEY: &str = "openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

impl Authority {
    pub fn create() -> Self {
        let directory = tempfile::tempdir().unwrap();
        shell(&format!(
            "cd {}; {NEW_KEY} -x509 -subj /CN=test-ca -keyout ca.key -out ca.pem",
            directory.path().display()
        ));
        Self(directory)
    }

    /// Gives a directory with `ca.pem`, `cert.pem` and `key.pem`. `names` is a subjectAltName.
    pub fn issue(&self, label: &str, names: &str, days: i32) -> PathBuf {
        let directory = self.0.path().join(label);
        shell(&format!(
            "mkdir -p {0}; cd {0}; cp ../ca.pem .; {NEW_KEY} -subj /CN={label} -addext subjectAltName={names} -keyout key.pem |
             openssl x509 -req -CA ca.pem -CAkey ../ca.key -days {days} -copy_extensions copy -out cert.pem",
            directory.display()
        ));
        directory
    }
}

/// The part of a daemon's configuration that serves remote clients with these certificates.
pub fn remote_config(certificates: &Path, identities: &str) -> String {
    let [certificate, key, client_ca] =
        ["cert.pem", "key.pem", "ca.pem"].map(|name| certificates.join(name));
    format!(
        "[remote]\nlisten = '0.0.0.0:7390'\ncertificate = {certificate:?}\nkey = {key:?}\nclient_ca = {client_ca:?}\nidentities = {{ {identities} }}\n"
    )
}
