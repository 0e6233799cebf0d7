//! Origins over HTTPS with a private CA, and over ssh.

use longshore_tests::*;

use crate::origins::{AUDIT, NESTED, Rig};

#[test]
fn a_private_ca_is_trusted_once_a_usual_variable_names_it() {
    let certificates = Certificates::issue();
    let (rig, files) = (Rig::on(WebServer::with_tls(&certificates)), Tree::empty());
    rig.web.set(Settings { login: Some("Bearer token".to_owned()), ..Settings::default() });
    let logins = files
        .file("logins", json!({&rig.web.url: {"bearer": "token"}}).to_string())
        .place("logins");
    for variable in ["UNRELATED", "SSL_CERT_FILE", "GIT_SSL_CAINFO"] {
        let mut command = rig.worker_command(&["--credentials", logins.to_str().unwrap()]);
        let worker = Worker::ready(command.env(variable, certificates.file("ca.pem")));
        for (origin, name) in [("git", "app"), ("archive", "app.tgz")] {
            let verdict = rig.run(origin, json!({"url": rig.web.at(name)}));
            if variable == "UNRELATED" {
                verdict.assert_failed("fetch_failed", "kept");
                assert!(verdict.text("/data/error/message").contains("SSL_CERT_FILE"), "{verdict}");
                assert_eq!(verdict["data"]["attempt"], 1);
            } else {
                assert_eq!(rig.inside(&verdict, "cat src/n"), "3");
            }
        }
        rig.pool.assert_drained(worker);
    }
}

#[test]
fn ssh_takes_the_operators_key_and_checks_the_servers() {
    let (rig, programs) = (Rig::new(), Tree::empty());
    rig.web.root.sh(NESTED);
    let answer =
        json!({"href": rig.web.at("lib/lfs"), "header": {"Authorization": "Bearer by-ssh"}});
    programs
        .file("git-lfs-authenticate", format!("#!/bin/sh\necho '{answer}'"))
        .chmod("git-lfs-authenticate", 0o755);
    rig.web.set(Settings { login: Some("Bearer by-ssh".to_owned()), ..Settings::default() });
    let ssh = SshServer::start(&format!("SetEnv PATH={}:/usr/bin:/bin", programs.path().display()));
    let (files, server) = (&ssh.files, format!("ssh://root@127.0.0.1:{}", ssh.port));
    let url = |name: &str| format!("{server}{}", rig.web.root.place(name).display());
    let log_in_with = |key: &str, known_hosts: &str| {
        files
            .file(
                "logins",
                json!({&server: {"ssh_key": key, "known_hosts": known_hosts}}).to_string(),
            )
            .place("logins")
    };
    let urls = format!("{server},{}", rig.web.url);
    let _worker = rig.worker(&[
        "--allow-url",
        &urls,
        "--credentials",
        log_in_with("other", "known_hosts").to_str().unwrap(),
    ]);
    let load = |name| rig.run("git", json!({"url": url(name), "submodules": true, "lfs": true}));

    load("top").assert_failed("source_unreadable", "kept");
    log_in_with("key", "wrong_hosts");
    load("top").assert_failed("fetch_failed", "kept");
    log_in_with(&files.sh("cat key"), &files.sh("cat known_hosts"));
    load("nothing").assert_failed("source_not_found", "kept");
    log_in_with("key", "known_hosts");
    let script = format!(
        "{AUDIT}; git remote get-url origin; cd lib; stat -c %s big.bin; cat deep*/app/src/n"
    );
    assert_eq!(rig.with_git(&load("top"), &script), format!("1\n{}\n100000\n2", url("top")));

    let own = format!(
        "ssh -F /dev/null -i {0}/key -o UserKnownHostsFile={0}/known_hosts",
        files.path().display()
    );
    let mut import =
        longshore(&["import", "--lfs", &url("lib"), &format!("{}:/own", rig.sandbox.name)]);
    import.env("GIT_SSH_COMMAND", own).run().ok();
    assert_eq!(rig.sandbox.sh("stat -c %s /own/big.bin"), "100000");
}
