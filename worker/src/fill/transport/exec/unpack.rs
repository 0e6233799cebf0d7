//! Feeds an archive to the image's tar.

use std::io;

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;

use super::{Flavor, ImageTar, diagnostics, output::Transcript};
use crate::{
    engine::{EngineError, Exec},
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
    /// Gives the id for [`Self::unpack`].
    pub(super) async fn create_unpacking(
        &self,
        directory: &str,
        sets_owner: bool,
    ) -> Result<String, EngineError> {
        let owner = if sets_owner { "--same-owner" } else { "--no-same-owner" };
        let options: &[&str] = match self.facts.flavor {
            // Records of 256 KiB instead of 10 spare most of its system calls.
            Flavor::Gnu => &[owner, "-b", "512", "--block-number", "--warning=no-timestamp"],
            Flavor::Busybox => &["-v"],
        };
        self.create_exec(&self.tar_words(&[&EXTRACT, options].concat(), directory), true).await
    }

    pub(super) async fn unpack(
        &self,
        exec_id: &str,
        directory: &str,
        mut archive: TarStream,
    ) -> Result<Receipt, TransportError> {
        let Exec { mut input, output } = self.engine.start_exec(exec_id).await?;

        // A list of names is shorter than the archive that holds them.
        let recording = Transcript::record(output, archive.meter());
        let feeding = async move {
            while let Some(chunk) = archive.next().await {
                // A tar that has stopped reading says why in its output.
                if input.write_all(&chunk?).await.is_err() {
                    break;
                }
            }
            let _ = input.shutdown().await;
            io::Result::Ok(())
        };
        let transcript = tokio::select! {
            transcript = recording => transcript,
            Err(abandoned) = feeding => return Err(EngineError::from(abandoned).into()),
        };

        let flavor = self.facts.flavor;
        let failed = |how: &str| Err(transcript.error(flavor, directory, how));
        if transcript.check_size().is_err() {
            return failed("was cut off");
        }
        match (self.engine.exit_code(exec_id).await?, flavor) {
            (Some(0), Flavor::Gnu) => {
                Ok(Receipt::EndBlock(diagnostics::end_block(&transcript.stdout_start)))
            }
            (Some(0), _) if diagnostics::busybox_left_something_out(&transcript.stderr) => {
                failed("left something out")
            }
            (Some(0), _) => Ok(Receipt::Listing {
                lines: transcript.stdout_lines,
                bytes: transcript.stdout_bytes,
            }),
            (Some(code), _) => failed(&format!("exited with {code}")),
            (None, _) => failed("vanished"),
        }
    }
}
