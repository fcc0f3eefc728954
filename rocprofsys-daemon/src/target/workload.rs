//! The job, rank, container and pod that a process belongs to.

use rocprofsys_proto::Workload;

use super::Process;

/// Innermost launcher first: torchrun's workers share the `SLURM_PROCID` of their `srun`.
const RANK_VARIABLES: [(&str, &str); 4] = [
    ("RANK", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_LOCALID"),
];

pub fn of(process: &Process) -> Workload {
    let environment = process.text("environ");
    let variable = |name: &str| {
        environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    };
    let number = |name: &str| variable(name)?.parse::<u32>().ok();
    let mut workload = from_cgroups(&process.text("cgroup"));
    if let Some((global, local)) =
        RANK_VARIABLES.iter().find(|(global, _)| number(global).is_some())
    {
        workload.rank = number(global);
        workload.local_rank = number(local);
    }
    if let Some(id) = number("SLURM_JOB_ID").filter(|_| is_sluid(&workload.job)) {
        workload.job = id.to_string();
    }
    workload
}

/// The paths in a `/proc/PID/cgroup` file, one for each hierarchy.
pub fn cgroup_paths(file: &str) -> impl Iterator<Item = &str> {
    file.lines().filter_map(|line| line.splitn(3, ':').nth(2))
}

pub fn from_cgroups(file: &str) -> Workload {
    let mut workload = Workload::default();
    for path in cgroup_paths(file) {
        let parts = || path.split('/');
        let is_slurm_root = |part: &str| {
            part == "slurm" || part.starts_with("slurm_") || part.ends_with("slurmstepd.scope")
        };
        // A user can name directories below their own slice, but those are not Slurm's.
        let mut in_slurm = parts()
            .take_while(|part| *part != "user.slice")
            .skip_while(|part| !is_slurm_root(part))
            .skip(1);
        if let Some(directory) = in_slurm.find(|part| !part.starts_with("uid_"))
            && let Some(job) =
                directory.strip_prefix("job_").or(is_sluid(directory).then_some(directory))
        {
            workload.job = job.into();
            workload.step = in_slurm
                .next()
                .and_then(|part| part.strip_prefix("step_"))
                .unwrap_or_default()
                .into();
        }
        for part in parts().map(|part| part.trim_end_matches(".scope").trim_end_matches(".slice")) {
            let last_word = part.rsplit('-').next().unwrap_or(part);
            if last_word.len() == 64 && last_word.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                workload.container = last_word.into();
            }
            if let Some(pod) = part
                .strip_prefix("pod")
                .or(last_word.strip_prefix("pod"))
                .filter(|_| path.contains("kubepods"))
            {
                workload.pod = pod.replace('_', "-");
            }
        }
    }
    workload
}

/// Slurm 26.05 names a job's directory by this id, which does not contain the job's number.
pub fn is_sluid(name: &str) -> bool {
    let digits = name.strip_prefix('s').unwrap_or_default();
    digits.len() == 13
        && digits.bytes().all(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_each_slurm_layout() {
        for (file, job, step) in [
            (
                "4:freezer:/slurm/uid_5/job_12/step_0/task_1\n1:name=systemd:/system.slice/slurmd.service",
                "12",
                "0",
            ),
            ("4:freezer:/slurm_gpu07/uid_5/job_12/step_batch", "12", "batch"),
            (
                "0::/system.slice/slurmstepd.scope/job_12/step_extern/user/task_special",
                "12",
                "extern",
            ),
            ("0::/system.slice/gpu07_slurmstepd.scope/job_12/step_3/user/task_0", "12", "3"),
            (
                "0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0",
                "s5K1KKYAYG5D00",
                "0",
            ),
            ("0::/system.slice/slurmstepd.scope/system", "", ""),
            ("0::/user.slice/user-5.slice/user@5.service/slurm/job_12", "", ""),
        ] {
            let workload = from_cgroups(file);
            assert_eq!((workload.job.as_str(), workload.step.as_str()), (job, step), "{file}");
        }
    }

    #[test]
    fn knows_containers_and_pods() {
        let id = "ab".repeat(32);
        for (path, pod) in [
            (
                format!(
                    "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice/cri-containerd-{id}.scope"
                ),
                "1-2",
            ),
            (format!("/kubepods/pod1-2/{id}"), "1-2"),
            (format!("/system.slice/docker-{id}.scope"), ""),
        ] {
            let workload = from_cgroups(&format!("0::{path}"));
            assert_eq!((workload.container.as_str(), workload.pod.as_str()), (id.as_str(), pod));
        }
    }
}
