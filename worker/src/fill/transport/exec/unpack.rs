//! Feeds an archive to the image's tar.

use super::{Flavor, ImageTar, diagnostics, output};
use crate::{
    call::Transcript,
    engine::{Command, EngineError},
    fill::transport::{
        TransportError,
        tar::{BLOCK_BYTES, Packed, TarStream},
    },
};

const EXTRACT: [&str; 4] = ["-x", "-p", "-f", "-"];

/// How far a tar says that it has read. Its exit code proves nothing: a tar whose input is cut
/// between two entries exits 0.
pub enum Receipt {
    /// The block at which GNU tar met the end-of-archive mark, if it did.
    EndBlock(Option<u64>),
    /// The size of busybox's list of the names that it has unpacked, one to a line.
    Listing { lines: u64, bytes: u64 },
}

impl Receipt {
    pub(super) fn covers(&self, packed: &Packed) -> bool {
        match *self {
            Self::EndBlock(block) => block == Some(packed.length / BLOCK_BYTES),
            // Lines prove nothing if names hold newlines. Otherwise they are the better measure,
            // since a busybox may print fewer bytes for a character that it finds unprintable.
            Self::Listing { bytes, .. } if packed.has_newline_in_name => {
                bytes == packed.name_bytes + packed.entries
            }
            Self::Listing { lines, .. } => lines == packed.entries,
        }
    }
}

/// Whether these are the words of a tar that some import started to unpack a tree.
pub(super) fn is_unpacking_command(words: &[String]) -> bool {
    let has = |word: &str| words.iter().any(|each| each == word);
    has("--numeric-owner") && words.windows(3).any(|three| three == ["tar", "-x", "-p"])
}

impl ImageTar {
    pub(super) async fn unpack(
        &self,
        directory: &str,
        sets_owner: bool,
        archive: TarStream,
    ) -> Result<Receipt, TransportError> {
        let flavor = self.facts.flavor;
        let owner = if sets_owner { "--same-owner" } else { "--no-same-owner" };
        let options: &[&str] = match flavor {
            // Records of 256 KiB instead of 10 spare most of its system calls.
            Flavor::Gnu => &[owner, "-b", "512", "--block-number", "--warning=no-timestamp"],
            Flavor::Busybox => &["-v"],
        };
        let words = self.tar_words(&[&EXTRACT, options].concat(), directory);
        let mut tar = self.spawn(Command { reads_input: true, ..self.command(&words) }).await?;

        // A list of names is shorter than the archive that holds them.
        let sent = archive.meter();
        let check_size = |said: &Transcript| output::check_size(said, sent());
        let feeding = tar.feed(archive);
        let mut said = output::transcript();
        tokio::select! {
            followed = said.follow(&mut tar, |said| check_size(said).is_ok()) => followed?,
            Err(abandoned) = feeding => return Err(EngineError::from(abandoned).into()),
        };

        check_size(&said)
            .map_err(|long| output::write_error(&said, flavor, directory).unwrap_or(long))?;
        let failed = |how: &str| Err(output::failure(&said, flavor, directory, how));
        match (said.exit_code, flavor) {
            (Some(0), Flavor::Gnu) => {
                Ok(Receipt::EndBlock(diagnostics::end_block(&said.stdout.kept)))
            }
            (Some(0), _) if diagnostics::busybox_left_something_out(&said.stderr.kept) => {
                failed("left something out")
            }
            (Some(0), _) => {
                Ok(Receipt::Listing { lines: said.stdout.lines, bytes: said.stdout.bytes })
            }
            (Some(code), _) => failed(&format!("exited with {code}")),
            (None, _) => failed("vanished"),
        }
    }
}
