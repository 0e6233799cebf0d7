//! Compiles the guest as a static program, which the worker then embeds.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=guest");
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"));
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([
        "guest/main.rs",
        "--crate-name=guest",
        "--edition=2024",
        "--target",
        &variable("TARGET"),
    ]);
    rustc.args([
        "-Copt-level=s",
        "-Clto",
        "-Cpanic=abort",
        "-Cstrip=symbols",
        "-Ctarget-feature=+crt-static",
    ]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let status = rustc.arg("-o").arg(Path::new(&variable("OUT_DIR")).join("guest")).status();
    if !status.is_ok_and(|status| status.success()) {
        println!(
            "cargo::error=cannot build the guest; it needs a static C library, which is libc6-dev on Debian and glibc-static on Fedora"
        );
    }
}
