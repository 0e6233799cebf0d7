//! Sends one archive through either transport. It has arrived only if the packer wrote all of it
//! and the unpacker can show that it read all of it.

use std::sync::Arc;

use longshore_messages::ErrorCode;

use super::{
    Journal, blocking, complaint,
    image_tar::{ImageTar, Receipt},
};
use crate::{
    archive::{self, Packed, Packing, TarStream},
    engine::{Engine, EngineError},
    failure::Failure,
    progress::Progress,
    source::{Limits, Tree, Walk},
};

pub(super) struct Transfer {
    pub tree: Arc<Tree>,
    /// Where the archive is unpacked.
    pub directory: String,
    pub packing: Packing,
    pub limits: Limits,
    pub progress: Arc<Progress>,
}

impl Transfer {
    pub async fn upload(self, engine: &Engine, container_id: &str) -> Result<Packed, Failure> {
        let (directory, dest) = (self.directory.clone(), self.tree.source().dest.clone());
        self.run(|stream| async move {
            let taken = stream.meter();
            engine.upload(container_id, &directory, stream).await.map_err(
                |error| match &error {
                    EngineError::Refused { message, .. } => {
                        complaint::recognise("the engine", message, &dest)
                            .unwrap_or_else(|| error.into())
                    }
                    _ => error.into(),
                },
            )?;
            Ok(Receipt::Bytes(taken()))
        })
        .await
    }

    pub async fn exec(self, tar: &ImageTar, journal: &mut impl Journal) -> Result<Packed, Failure> {
        let (directory, dest) = (self.directory.clone(), self.tree.source().dest.clone());
        self.run(|stream| async move { tar.unpack(&directory, &dest, stream, journal).await }).await
    }

    async fn run<F>(self, unpack: impl FnOnce(TarStream) -> F) -> Result<Packed, Failure>
    where
        F: Future<Output = Result<Receipt, Failure>>,
    {
        let (writer, stream) = archive::channel();
        let Self { tree, packing, limits, progress, .. } = self;
        let pack = blocking::run(move |stop| {
            // When one side fails, so does the other. Keep the first cause: a fault of the source
            // ends the transfer here and now, while a reader that hung up has more to say.
            match packing.write(
                &Walk { tree: &tree, limits, opens_files: true, stop },
                writer,
                &progress,
            ) {
                Err(failure) if failure.code != ErrorCode::EngineError => Err(failure),
                packed => Ok(packed),
            }
        });
        let (packed, receipt) = tokio::try_join!(pack, async { Ok(unpack(stream).await) })?;
        let (receipt, packed) = (receipt?, packed?);
        let has_all = match receipt {
            Receipt::Bytes(bytes) => bytes >= packed.length,
            Receipt::Entries(entries) => entries >= packed.entries,
        };
        if !has_all {
            let message = "the unpacker reported success without having read the whole archive; check the connection to the engine, and the image's tar";
            return Err(Failure::new(ErrorCode::EngineError, message));
        }
        Ok(packed)
    }
}
