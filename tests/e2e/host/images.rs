//! Trees in file system images, whose times and inode numbers say nothing of their content.

use longshore_tests::*;

const SQUASHFS: &str = "mksquashfs tree image -all-time 0 -mkfs-time 0 -quiet -no-progress";
const EXT4: &str = "mke2fs -q -t ext4 -O ^has_journal -d tree image 2M
    for name in file link; do debugfs -w -R \"set_inode_field $name ctime @1\" image; done";

/// A loop device, which gives all its images the same device number.
struct Drive {
    scratch: Tree,
    device: String,
}

impl Drive {
    fn new() -> Self {
        let scratch = Tree::empty();
        let device =
            scratch.sh("mkdir tree mounted; truncate -s 4M disk; losetup --find --show disk");
        Self { scratch, device }
    }

    /// Mounts for the worker what `make` writes to `image`, from a tree with a file and a link.
    fn insert(&self, worker: &Worker, make: &str, content: &str, target: &str) {
        let (device, pid) = (&self.device, worker.process.pid());
        self.scratch.sh(&format!(
            "inside() {{ nsenter --mount --target {pid} \"$@\" \"$PWD/mounted\"; }}
             if inside mountpoint -q; then inside umount; fi
             rm -f image; echo {content} > tree/file; ln -sfn {target} tree/link; touch -hd @1 tree/*
             {make}; dd if=image of={device} conv=fsync status=none; inside mount -o ro {device}"
        ));
    }
}

impl Drop for Drive {
    fn drop(&mut self) {
        self.scratch.sh(&format!("losetup --detach {}", self.device));
    }
}

#[test]
fn an_overlay_shows_the_image_that_is_mounted_now() {
    let (pool, drive) = (Pool::declared(), Drive::new());
    // Other tests' namespaces would get copies of a mount on the host, and keep the device busy.
    let command = pool.worker_command(&["--allow-image", BUSYBOX]);
    let worker = Worker::ready(&mut wrapped(&["unshare", "--mount"], &command));
    for (make, content, target, is_known) in [
        (SQUASHFS, "one", "a", false),
        (SQUASHFS, "two", "a", false),
        (SQUASHFS, "two", "b", false),
        (SQUASHFS, "one", "a", true),
        (EXT4, "one", "a", false),
        (EXT4, "two", "a", false),
    ] {
        drive.insert(&worker, make, content, target);
        let sandbox = Sandbox::reserve();
        let job = job(&sandbox.name, drive.scratch.place("mounted"), "/app");
        let event = pool
            .run(&job.with_source("method", "overlay").with("create", json!({"image": BUSYBOX})));
        let shown = sandbox.sh("echo $(cat /app/file) $(readlink /app/link)");
        assert_eq!(shown, format!("{content} {target}"), "{make}");
        assert_eq!(event.assert_succeeded()["cached"], is_known, "{make}");
    }
}
