//! Sends one archive through either transport. It has arrived only if the packer wrote all of it
//! and the unpacker can show that it read all of it.

use std::sync::Arc;

use futures_util::future::try_join_all;
use longshore_messages::ErrorCode;

use super::{
    Journal, blocking, complaint,
    image_tar::{ImageTar, Receipt},
};
use crate::{
    archive::{self, Occupants, Packed, Packing, TarStream},
    engine::{Engine, EngineError},
    failure::Failure,
    progress::Progress,
    source::{Limits, Share, Tree, Walk},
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
    pub async fn upload(&self, engine: &Engine, container_id: &str) -> Result<Packed, Failure> {
        self.run(Share::WHOLE, Occupants::default(), |stream| async move {
            let taken = stream.meter();
            engine.upload(container_id, &self.directory, stream).await.map_err(
                |error| match &error {
                    EngineError::Refused { message, .. } => {
                        complaint::recognise("the engine", message, &self.tree.source().dest)
                            .unwrap_or_else(|| error.into())
                    }
                    _ => error.into(),
                },
            )?;
            Ok(Receipt::Bytes(taken()))
        })
        .await
    }

    /// Shares the tree among `streams` tars, of which only the first is told of `occupants`. Each
    /// sets a directory's mtime after its own writes there, so the last to leave sets it for good.
    pub async fn exec(
        &self,
        tar: &ImageTar,
        streams: usize,
        mut occupants: Occupants,
        journal: &mut impl Journal,
    ) -> Result<Packed, Failure> {
        let exec_ids =
            try_join_all((0..streams).map(|_| tar.prepare_unpacking(&self.directory))).await?;
        journal.will_exec(&exec_ids).await;
        let source = self.tree.source();
        let runs = Share::each_of(streams).zip(&exec_ids).map(|(share, exec_id)| {
            self.run(share, std::mem::take(&mut occupants), |stream| {
                tar.unpack(exec_id, &source.dest, stream)
            })
        });
        let mut shares = try_join_all(runs.collect::<Vec<_>>()).await?.into_iter();
        let mut whole = shares.next().unwrap_or_default();
        shares.try_for_each(|share| whole.tally.merge(share.tally, source))?;
        Ok(whole)
    }

    async fn run<F>(
        &self,
        share: Share,
        occupants: Occupants,
        unpack: impl FnOnce(TarStream) -> F,
    ) -> Result<Packed, Failure>
    where
        F: Future<Output = Result<Receipt, Failure>>,
    {
        let (writer, stream) = archive::channel();
        let (tree, progress) = (Arc::clone(&self.tree), Arc::clone(&self.progress));
        let (packing, limits) = (self.packing.clone(), self.limits);
        let pack = blocking::run(move |stop| {
            // When one side fails, so does the other. Keep the first cause: a fault of the source
            // ends the transfer here and now, while a reader that hung up has more to say.
            let walk = Walk { tree: &tree, limits, opens_files: true, share, stop };
            match packing.write(&walk, occupants, writer, &progress) {
                Err(failure) if failure.code != ErrorCode::EngineError => Err(failure),
                packed => Ok(packed),
            }
        });
        let (packed, receipt) = tokio::try_join!(pack, async { Ok(unpack(stream).await) })?;
        match (receipt?, packed) {
            (Receipt::Bytes(bytes), Ok(packed)) if bytes >= packed.length => Ok(packed),
            (Receipt::Entries(entries), Ok(packed)) if entries >= packed.entries => Ok(packed),
            _ => Err(Failure::new(
                ErrorCode::EngineError,
                "the unpacker reported success without having read the whole archive; check the connection to the engine, and the image's tar",
            )),
        }
    }
}
