//! The guest, for a container that a test makes with flags of its own.

use std::{path::PathBuf, sync::LazyLock};

use serde_json::json;

use crate::{BUSYBOX, Engine, Json, Run, Sandbox, binary, import_job, unique};

/// A copy of what a created container has at `/.longshore`.
static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    let (sandbox, directory) = (Sandbox::reserve(), binary().with_file_name("guest-for-tests"));
    let job = json!({"id": "guest", "container": sandbox.name, "create": {"image": BUSYBOX, "idle": true}});
    import_job(&job).assert_succeeded();
    let _ = std::fs::remove_dir_all(&directory);
    Engine::default()
        .command(&["cp", &format!("{}:/.longshore", sandbox.name)])
        .arg(&directory)
        .run()
        .ok();
    directory
});

/// Removed when dropped, which must come after its container's removal.
pub struct GuestVolume {
    name: String,
    /// For `docker run`.
    pub flag: String,
}

impl Default for GuestVolume {
    fn default() -> Self {
        let (name, device) =
            (unique("longshore-guest.test"), format!("--opt=device={}", DIRECTORY.display()));
        Engine::default()
            .docker(&["volume", "create", "--opt=type=none", "--opt=o=bind", &device, &name])
            .ok();
        Self { flag: format!("--volume={name}:/.longshore:ro"), name }
    }
}

impl Drop for GuestVolume {
    fn drop(&mut self) {
        Engine::default().docker(&["volume", "rm", &self.name]);
    }
}
