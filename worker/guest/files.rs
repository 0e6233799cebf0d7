//! Reading, writing and looking at one file, with the user's own rights. Each runs as a command,
//! whose exit code is the number of its error.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::Path,
};

const EFBIG: i32 = 27;

pub fn read(path: &Path, limit: u64) -> io::Result<()> {
    let file = File::open(path)?;
    let found = file.metadata()?;
    // The size that a file gives may be less than it holds.
    let is_too_large = (found.is_file() && found.len() > limit)
        || io::copy(&mut file.take(limit.saturating_add(1)), &mut io::stdout())? > limit;
    io::stdout().flush()?;
    if is_too_large { Err(io::Error::from_raw_os_error(EFBIG)) } else { Ok(()) }
}

/// A file that exists keeps its mode, unless `mode` says otherwise.
pub fn write(path: &Path, mode: Option<u32>) -> io::Result<()> {
    let open = || {
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(mode.unwrap_or(0o666))
            .open(path)
    };
    let mut file = match open() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            path.parent().map(fs::create_dir_all).transpose().and_then(|_| open())
        }
        opened => opened,
    }?;
    // This comes first, so that a refusal costs no content.
    mode.map(|mode| file.set_permissions(Permissions::from_mode(mode))).transpose()?;
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    io::copy(&mut io::stdin(), &mut file).map(drop)
}

/// Prints its mode in decimal digits, a space, and where it leads if it is a symlink.
pub fn look(path: &Path) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    let target = if found.is_symlink() { path.read_link()? } else { "".into() };
    let mut output = io::stdout();
    output.write_all(
        &[format!("{} ", found.mode()).as_bytes(), target.as_os_str().as_bytes()].concat(),
    )?;
    output.flush()
}
