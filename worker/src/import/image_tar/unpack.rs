//! Feeds an archive to the image's tar.

use std::io;

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;

use super::{Flavor, ImageTar, output::Transcript};
use crate::{
    archive::TarStream,
    engine::{EngineError, Exec},
    failure::Failure,
};

/// How much an unpacker says it has read. Its exit code proves nothing: a tar whose input is cut
/// between two entries exits 0.
pub enum Receipt {
    Bytes(u64),
    Entries(u64),
}

impl ImageTar {
    /// Gives the exec's id, which can be written down before anything runs.
    pub async fn prepare_unpacking(&self, directory: &str) -> Result<String, Failure> {
        let owner = if self.needs_no_chown { "--no-same-owner" } else { "--same-owner" };
        let options: &[&str] = match self.flavor {
            // Records of 256 KiB instead of 10 spare most of its system calls.
            Flavor::Gnu => &["-x", "-p", owner, "-b", "512", "--totals", "--warning=no-timestamp"],
            Flavor::Busybox => &["-x", "-p", "-v"],
        };
        let command = self.tar_command(options, directory, &[], true);
        Ok(self.engine.create_exec(&self.container_id, command).await?)
    }

    /// `dest` is for errors.
    pub async fn unpack(
        &self,
        exec_id: &str,
        dest: &str,
        mut archive: TarStream,
    ) -> Result<Receipt, Failure> {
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

        if transcript.check_size().is_err() {
            return Err(transcript.failure(dest, "was cut off"));
        }
        match self.engine.exit_code(exec_id).await? {
            // It exits 0 though it could not make a directory.
            Some(0)
                if self.flavor == Flavor::Busybox
                    && transcript.stderr_after("tar: can't").is_some() =>
            {
                Err(transcript.failure(dest, "left something out"))
            }
            Some(0) => Ok(self.receipt(&transcript)),
            Some(code) => Err(transcript.failure(dest, &format!("exited with {code}"))),
            None => Err(transcript.failure(dest, "vanished")),
        }
    }

    fn receipt(&self, transcript: &Transcript) -> Receipt {
        match self.flavor {
            Flavor::Busybox => Receipt::Entries(transcript.stdout_lines),
            Flavor::Gnu => {
                let total = transcript.stderr_after("Total bytes read: ");
                Receipt::Bytes(
                    total.and_then(|total| total.split(' ').next()?.parse().ok()).unwrap_or(0),
                )
            }
        }
    }
}
