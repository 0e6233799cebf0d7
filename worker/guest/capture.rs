//! Prints a report on a snapshot's layers, and then their tars. This runs in a helper that shares a paused sandbox's processes,
//! and so sees its files through `/proc/1/root`. The helper's own root is what the sandbox began with.
//!
//! The words are the most bytes and the older root. Then come `volume DEST` and
//! `overlay DEST OLDER PREFIX` for each of those. An older tree may be empty, for none.

use std::{
    collections::HashSet,
    env,
    ffi::OsString,
    fs::{self, File, Metadata},
    io::{self, BufWriter, Write},
    os::{
        fd::AsFd,
        unix::{
            ffi::OsStringExt,
            fs::{MetadataExt, chroot},
        },
    },
    path::{Path, PathBuf},
    time::SystemTime,
};

use crate::{
    changes::Changes,
    layer::{Failure, Form, Layer, Older, Result, unreadable, unwritable},
    processes::Processes,
    protocol::{self, CHUNK_BYTES, Captured, NotCaptured},
};

pub const GUEST_DIRECTORY: &str = "/.longshore";

struct Mount {
    point: PathBuf,
    is_writable: bool,
    /// The kernel's overlay copies all the directories above a change, unless it keeps hard links joined.
    shows_changes_above: bool,
}

struct Sandbox {
    mounts: Vec<Mount>,
    mount_points: HashSet<PathBuf>,
}

pub fn run(words: &[&str]) -> io::Result<()> {
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut output = BufWriter::with_capacity(CHUNK_BYTES, stdout);
    let printed = survey(words).and_then(|(captured, layers)| {
        output.write_all(&protocol::frame(&captured)).map_err(unwritable)?;
        output.flush().map_err(unwritable)?;
        layers.iter().try_for_each(|changes| changes.print(&mut output))?;
        output.flush().map_err(unwritable)
    });
    let why = match printed {
        Ok(()) => return Ok(()),
        Err(Failure::Refused(why)) => NotCaptured { refusal: Some(why) },
        Err(Failure::TooLarge) => NotCaptured { refusal: None },
    };
    io::stderr().write_all(&protocol::frame(&why))
}

fn survey(words: &[&str]) -> Result<(Captured, Vec<Changes>)> {
    let malformed = || Failure::Refused("the helper was started wrongly".to_owned());
    let &[most_bytes, older_root, ref rest @ ..] = words else {
        return Err(malformed());
    };
    let mut room: u64 = most_bytes.parse().map_err(|_| malformed())?;
    let processes = Processes::list();
    let sandbox = Sandbox::enter()?;

    let (mut volumes, mut overlays, mut rest) = (Vec::new(), Vec::new(), rest);
    while !rest.is_empty() {
        rest = match rest {
            ["volume", dest, rest @ ..] => {
                volumes.push(sandbox.mount_at(dest)?);
                rest
            }
            ["overlay", dest, older, prefix, rest @ ..] => {
                overlays.push((sandbox.mount_at(dest)?, *older, Form::LowerDirectory(prefix)));
                rest
            }
            _ => return Err(malformed()),
        };
    }
    // An outer volume would wipe out an inner one that came before it.
    volumes.sort_by_key(|mount| &mount.point);

    let (mut captured, mut layers) = (Captured::default(), Vec::new());
    let root = (sandbox.mount_at("/")?, older_root, Form::ImageLayer);
    for &(mount, older, form) in [root].iter().chain(&overlays) {
        let mut layer = Layer::new((form, &mount.point), &sandbox.mount_points, room);
        let older = (!older.is_empty()).then(|| Older {
            path: Path::new(".").join(older.trim_start_matches('/')),
            shows_changes_above: mount.shows_changes_above,
        });
        layer.compare(&mount.point, older.as_ref())?;
        if form == Form::ImageLayer {
            volumes.iter().try_for_each(|volume| layer.replace(&volume.point))?;
        }
        let (summary, changes) = layer.finish()?;
        room -= captured.layers.push_mut(summary).disk_bytes;
        layers.push(changes);
    }

    let kept = Vec::from_iter(volumes.into_iter().chain(overlays.iter().map(|overlay| overlay.0)));
    let others = sandbox.mounts.iter().filter(|it| kept.iter().all(|kept| kept.point != it.point));
    let written = others.filter(|mount| {
        processes.first_guest_at().is_some_and(|time| mount.was_written_since(time))
    });
    captured.left_out.extend(processes.are_at_work().then(|| "processes".to_owned()));
    captured.left_out.extend(written.map(|mount| mount.point.to_string_lossy().into_owned()));
    Ok((captured, layers))
}

impl Sandbox {
    /// From here on an absolute path is the sandbox's, and a relative one the helper's.
    fn enter() -> Result<Self> {
        let (table, root) = (Path::new("/proc/1/mountinfo"), Path::new("/proc/1/root"));
        let lines = fs::read(table).map_err(unreadable(table))?;
        let mounts = Vec::from_iter(lines.split(|byte| *byte == b'\n').filter_map(Mount::parse));
        let mount_points: HashSet<_> = mounts.iter().map(|mount| mount.point.clone()).collect();
        if !mount_points.contains(Path::new(GUEST_DIRECTORY)) {
            return Err(Failure::Refused("its first process has changed its root".to_owned()));
        }
        env::set_current_dir("/").and_then(|()| chroot(root)).map_err(unreadable(root))?;
        let attributes = |path: &str| {
            let of = |it: Metadata| (it.mode(), it.uid(), it.gid());
            fs::metadata(path).map(of).map_err(unreadable(root))
        };
        if attributes("/")? != attributes(".")? {
            let why =
                "`/` itself has another owner or mode, which no image can hold; change that back";
            return Err(Failure::Refused(why.to_owned()));
        }
        Ok(Self { mounts, mount_points })
    }

    fn mount_at(&self, dest: &str) -> Result<&Mount> {
        let point = Path::new(dest).canonicalize().ok();
        let found = self.mounts.iter().rev().find(|mount| Some(&mount.point) == point.as_ref());
        found.ok_or_else(|| {
            Failure::Refused(format!("the volume at {dest} has been moved; move it back"))
        })
    }
}

impl Mount {
    /// See proc_pid_mountinfo(5).
    fn parse(line: &[u8]) -> Option<Self> {
        let fields = Vec::from_iter(line.split(|byte| *byte == b' '));
        let &[.., kind, _, options] = &fields[..] else { return None };
        let has_index = options.split(|byte| *byte == b',').any(|option| option == b"index=on");
        Some(Self {
            point: unescape(fields.get(4)?),
            is_writable: fields.get(5)?.starts_with(b"rw"),
            shows_changes_above: kind == b"overlay" && !has_index,
        })
    }

    /// Of a directory, this sees only whether entries have come or gone at its top.
    fn was_written_since(&self, time: SystemTime) -> bool {
        let is_kernels = ["/proc", "/sys", "/dev"].iter().any(|top| self.point.starts_with(top));
        let holds_files = self.point == Path::new("/dev/shm") || !is_kernels;
        let is_later = |it: Metadata| it.modified().is_ok_and(|modified| modified > time);
        let is_root = self.point.parent().is_none();
        self.is_writable && holds_files && !is_root && self.point.metadata().is_ok_and(is_later)
    }
}

/// A space, a tab, a line feed or a backslash stands there as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte: u8, digit| (byte << 3) | (digit & 7)));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}
