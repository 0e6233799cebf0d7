mod calls;
mod changing_sources;
mod destinations;
mod direct;
mod exec;
mod existing_content;
mod fidelity;
mod limits;
mod overlay;
mod own_files;
mod own_mounts;
mod owners;
mod random_containers;
mod random_trees;
mod replacing;
mod repositories;
mod sandboxes;
mod selection;
mod setup;
mod starting;
mod system_directories;

use std::path::Path;

use longshore_tests::{
    BUSYBOX, Engine, GNU, GuestVolume, Kind, Listing, Sandbox, Value, import, is_root,
};

/// A container, and the transport to fill it through.
pub struct Way {
    pub sandbox: Sandbox,
    pub transport: &'static str,
    image: &'static str,
    _guest: Option<GuestVolume>,
}

/// `scripts/test engines` names the engine, for the differences that docs/transports.md lists.
fn engine_is(name: &str) -> bool {
    std::env::var("LONGSHORE_TEST_ENGINE").is_ok_and(|engine| engine == name)
}

/// While it runs, only `exec` reaches it.
pub fn is_gvisor() -> bool {
    engine_is("gvisor")
}

pub fn is_podman() -> bool {
    engine_is("podman")
}

/// A container then has only 65,536 ids.
pub fn is_remapped() -> bool {
    Engine::default().docker(&["info"]).ok().contains("userns")
}

/// Podman may drop the last words of a command that exits before it has read its input.
pub fn has_lost_tars_words(event: &Value) -> bool {
    let error = &event["data"]["error"];
    is_podman()
        && error["code"] == "engine_error"
        && error["message"].to_string().contains("attach")
}

/// The transport that `auto` takes for a small tree and an ordinary dest in a running container.
pub fn plain_transport() -> &'static str {
    if is_gvisor() { "exec" } else { "archive" }
}

/// Only root can write from the host, and not into gVisor.
pub fn has_direct() -> bool {
    is_root() && !is_gvisor()
}

/// The engine's unpacker, GNU tar, busybox tar, the guest and `direct`, each in a container run with `flags`.
pub fn every_way(flags: &[&str]) -> impl Iterator<Item = Way> {
    let ways = [("archive", BUSYBOX), ("exec", GNU), ("exec", BUSYBOX), ("guest", BUSYBOX)];
    let direct = has_direct().then_some(("direct", BUSYBOX));
    ways.into_iter().skip(is_gvisor().into()).chain(direct).map(move |(transport, image)| {
        println!("through {transport} into {image} {flags:?}");
        let guest = (transport == "guest").then(GuestVolume::default);
        let mount = Vec::from_iter(guest.iter().map(|volume| volume.flag.as_str()));
        Way {
            sandbox: Sandbox::run(image, &[flags, &mount].concat()),
            transport,
            image,
            _guest: guest,
        }
    })
}

impl Way {
    #[track_caller]
    pub fn import(&self, source: impl AsRef<Path>, dest: &str, flags: &[&str]) -> Value {
        import(source, &self.sandbox, dest, &[&["--transport", self.transport], flags].concat())
    }

    pub fn is_busybox_tar(&self) -> bool {
        (self.transport, self.image) == ("exec", BUSYBOX)
    }

    /// Busybox tar sets no mtime on a symlink, and makes links last, which touches their directories.
    #[track_caller]
    pub fn assert_holds(&self, directory: &str, expected: Listing) {
        let is_link =
            |(path, entry): (&std::path::PathBuf, &longshore_tests::Entry)| match &entry.kind {
                Kind::File { first_name, .. } => first_name != path,
                kind => *kind != Kind::Directory,
            };
        let loses_mtimes = self.is_busybox_tar() && expected.0.iter().any(is_link);
        let level = |listing: Listing| {
            listing.changed(|entry| {
                if loses_mtimes && !matches!(entry.kind, Kind::File { .. }) {
                    entry.mtime = 0;
                }
            })
        };
        level(self.sandbox.listing(directory)).assert_is(&level(expected));
    }
}
