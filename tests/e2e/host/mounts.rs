//! Mounts that take root on the host to set up.

use std::{
    io::{Read, Write},
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    process::Command,
};

use longshore_tests::*;

/// Unmounted when dropped.
pub struct Mounted(PathBuf);

impl Mounted {
    pub fn tmpfs(path: &Path, options: &str) -> Self {
        Command::new("mount").args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(path).run().ok();
        Self(path.to_owned())
    }

    /// Makes a file system in the file `image`.
    pub fn ext4(path: &Path, image: PathBuf) -> Self {
        Command::new("mkfs.ext4")
            .args(["-q", "-m", "0", "-O", "^has_journal"])
            .arg(&image)
            .run()
            .ok();
        Command::new("mount").args(["-o", "loop"]).arg(image).arg(path).run().ok();
        Self(path.to_owned())
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).run();
    }
}

#[test]
fn a_read_only_mount_is_read_only_all_the_way_down_or_refused() {
    let (tree, private) = (Tree::small(), PrivateEngine::start(&[]));
    let _below = Mounted::tmpfs(&tree.directory("below").place("below"), "size=1m");
    tree.file("below/file", "x");
    let sandbox = private.engine.reserve();
    let job = job(&sandbox.name, &tree, "/app")
        .with("create", json!({"image": GNU}))
        .with_source("method", "mount");
    let mut import = longshore(&["import", "--json", "--job", "-"]);
    let event = import.env("DOCKER_HOST", private.engine.host()).run_with(job.to_string()).json();
    let version = private.engine.docker(&["version", "-f", "{{.Server.APIVersion}}"]);
    if version.ok() < "1.44" {
        event.assert_failed("create_failed", "absent");
    } else {
        event.assert_succeeded();
        assert_eq!(sandbox.sh("touch /app/below/new 2> /dev/null || ls /app/below"), "file");
    }
}

/// Serves a volume plugin whose volumes report a status, as rclone's do.
fn serve_plugin(socket: &Path, directory: &Tree) {
    let listener = UnixListener::bind(socket).unwrap();
    let volume =
        json!({"Name": "remote", "Mountpoint": directory.path(), "Status": {"Mounts": []}});
    // Each call picks the fields that it needs.
    let answer = json!({
        "Implements": ["VolumeDriver"], "Capabilities": {"Scope": "local"},
        "Mountpoint": directory.path(), "Volume": volume, "Volumes": [volume],
    });
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.read(&mut [0; 4096]);
            let _ = write!(stream, "HTTP/1.0 200 OK\r\n\r\n{answer}");
        }
    });
}

#[test]
fn a_plugins_volume_does_not_get_in_the_way() {
    let (tree, remote) = (Tree::small(), Tree::empty());
    let (private, plugins) = PrivateEngine::start_with_plugins();
    serve_plugin(&plugins.join("cloud.sock"), &remote);
    let mount = "type=volume,src=remote,dst=/remote,volume-driver=cloud";
    let sandbox = private.engine.run(GNU, &["--mount", mount]);
    for dest in ["/app", "/remote/app"] {
        longshore(&["import", ".", &format!("{}:{dest}", sandbox.name)])
            .current_dir(tree.path())
            .env("DOCKER_HOST", private.engine.host())
            .run()
            .ok();
        sandbox.listing(dest).assert_is(&tree.expected(0, 0));
    }
}
