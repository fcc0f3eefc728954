//! A .deb, an .rpm and a tarball of one tree, whose binaries run on glibc 2.28.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::setup::TOOLS;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SUMMARY: &str = "Names the cause of a hung or slow job, without restarting it";
const CONFIGURATION: &str = "/etc/rocprofsys/rocprofsysd.toml";
/// Neither script touches the recordings.
const AFTER_INSTALL: &str = "if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart rocprofsysd
fi";
const BEFORE_REMOVAL: &str = "if [ -d /run/systemd/system ]; then
    systemctl disable --now rocprofsysd
fi";

pub fn build(sh: &Shell) -> Result<()> {
    let target = std::fs::canonicalize(sh.current_dir())?.join("target");
    let out = target.join("package");
    let tree = target.join("package/tree");
    sh.remove_path(&out)?;
    lay_out(sh, &tree)?;
    let _inside = sh.push_dir(&out);
    cmd!(sh, "tar --create --gzip --owner=0 --group=0 --directory tree --file rocprofsys-{VERSION}-x86_64.tar.gz etc usr").run()?;

    let header = format!(
        "Name: rocprofsys\nVersion: {VERSION}\nRelease: 1\nSummary: {SUMMARY}\nLicense: MIT\n%description\n{SUMMARY}."
    );
    let files = format!(
        "%config(noreplace) {CONFIGURATION}\n/usr/bin/*\n/usr/lib/systemd/system/*\n/usr/share/rocprofsys\n/usr/share/doc/rocprofsys\n/usr/share/man/man1/*\n/usr/share/*/*/*rocprofsysctl"
    );
    let scripts = format!("%post\n{AFTER_INSTALL}\n%preun\n[ $1 = 0 ] || exit 0\n{BEFORE_REMOVAL}");
    sh.write_file(
        "rpm.spec",
        format!(
            "{header}\n%install\ncp -a {}/. %{{buildroot}}\n%files\n{files}\n{scripts}\n",
            tree.display()
        ),
    )?;
    let settings = [
        format!("_topdir {}/rpm", out.display()),
        format!("_rpmdir {}", out.display()),
        "_build_id_links none".into(),
        "__os_install_post %{nil}".into(),
        "_rpmfilename %%{NAME}-%%{VERSION}-1.x86_64.rpm".into(),
    ];
    cmd!(sh, "rpmbuild --quiet -bb rpm.spec")
        .args(settings.iter().flat_map(|setting| ["--define", setting]))
        .run()?;

    let control = format!(
        "Package: rocprofsys\nVersion: {VERSION}\nArchitecture: amd64\nMaintainer: The rocprofsys authors\nDepends: libc6 (>= 2.28), libgcc-s1 | libgcc1\nSection: devel\nPriority: optional\nDescription: {SUMMARY}\n"
    );
    sh.write_file("tree/DEBIAN/control", control)?;
    sh.write_file("tree/DEBIAN/conffiles", format!("{CONFIGURATION}\n"))?;
    sh.write_file("tree/DEBIAN/postinst", format!("#!/bin/sh\nset -e\n{AFTER_INSTALL}\n"))?;
    sh.write_file(
        "tree/DEBIAN/prerm",
        format!("#!/bin/sh\nset -e\n[ \"$1\" = remove ] || exit 0\n{BEFORE_REMOVAL}\n"),
    )?;
    cmd!(sh, "chmod 755 tree/DEBIAN/postinst tree/DEBIAN/prerm").quiet().run()?;
    cmd!(sh, "dpkg-deb --root-owner-group -Zgzip --build tree rocprofsys_{VERSION}_amd64.deb")
        .run()?;
    ["tree", "rpm", "rpm.spec"].iter().try_for_each(|scratch| sh.remove_path(scratch))?;
    eprintln!("The packages are in target/package.");
    Ok(())
}

fn lay_out(sh: &Shell, tree: &Path) -> Result<()> {
    let old_glibc = std::fs::canonicalize(sh.current_dir())?
        .join(TOOLS)
        .join("glibc-2.28/x86_64-conda-linux-gnu/sysroot");
    let bin = sh.create_dir(tree.join("usr/bin"))?;
    for name in ["rocprofsysd", "rocprofsysctl"] {
        // Only the link decides which glibc a binary needs, so the usual build's crates serve.
        // What this host's libgcc needs does not matter: the run below has an old one.
        let link = format!(
            "-Clink-args=--sysroot={0} -B{0}/usr/lib64 -L{0}/usr/lib64 -L{0}/lib64 -Wl,--allow-shlib-undefined",
            old_glibc.display()
        );
        cmd!(sh, "cargo rustc --locked --release --package rocprofsys-daemon --bin {name} -- -Cstrip=symbols {link}").run()?;
        sh.copy_file(format!("target/release/{name}"), &bin)?;
        cmd!(sh, "{old_glibc}/lib64/ld-linux-x86-64.so.2 --library-path {old_glibc}/lib64:{TOOLS}/old-libgcc/lib {bin}/{name} --version").run()?;
    }
    for (source, directory) in [
        ("config/rocprofsysd.toml", "etc/rocprofsys"),
        ("config/rocprofsysd.service", "usr/lib/systemd/system"),
        ("config/prometheus-rules.yml", "usr/share/rocprofsys"),
        ("config/grafana-dashboard.json", "usr/share/rocprofsys"),
        ("proto/rocprofsys", "usr/share/rocprofsys"),
        ("docs", "usr/share/doc/rocprofsys"),
        ("README.md", "usr/share/doc/rocprofsys"),
        ("LICENSE", "usr/share/doc/rocprofsys"),
    ] {
        let directory = sh.create_dir(tree.join(directory))?;
        cmd!(sh, "cp --recursive {source} {directory}").quiet().run()?;
    }
    cmd!(sh, "{bin}/rocprofsysctl manual {tree}/usr/share/man/man1").run()?;
    for (shell, path) in [
        ("bash", "bash-completion/completions/rocprofsysctl"),
        ("zsh", "zsh/site-functions/_rocprofsysctl"),
    ] {
        sh.write_file(
            tree.join("usr/share").join(path),
            cmd!(sh, "{bin}/rocprofsysctl completions {shell}").read()?,
        )?;
    }
    Ok(())
}
