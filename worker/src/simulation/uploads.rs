//! Uploads in memory. The producer's side is the real one, and so is the job's wait for it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use longshore_messages::{Answer, Job, Piece, UploadStep, UploadedTree};
use tokio::time::sleep;

use super::world::World;
use crate::{
    call::{Caller, Uploader},
    clock::Time,
    source::upload::{Part, SILENCE, UploadError},
};

const BATCHES: u8 = 3;
const GLANCE: Duration = Duration::from_millis(100);

/// What the pool's cache has.
#[derive(Default)]
pub struct Stored {
    pieces: BTreeSet<String>,
    /// By their ids: when each producer was last heard, and the tree that it has ended with.
    uploads: BTreeMap<String, (Time, Option<UploadedTree>)>,
}

/// All trees have their first piece in common.
pub fn pieces_of(job: &Job) -> Vec<Piece> {
    let piece = |index| {
        Piece(format!("{index}{:0>63}", hex::encode(if index == 0 { "" } else { &job.id })), 1)
    };
    (0..BATCHES).map(piece).collect()
}

fn id_of(job: &Job) -> Option<&String> {
    job.sources.first()?.upload.as_ref().map(|upload| &upload.id)
}

impl Stored {
    pub fn receive(&mut self, step: UploadStep, now: Time) -> Answer {
        let (mut answer, (heard_at, end)) =
            (Answer::default(), self.uploads.entry(step.id).or_default());
        answer.lacking =
            (0..step.offer.len()).filter(|at| !self.pieces.contains(&step.offer[*at].0)).collect();
        self.pieces.extend(step.pieces.into_iter().map(|piece| piece.0));
        (*heard_at, *end) = (now, end.take().or(step.tree));
        answer.wanted = end.is_none();
        answer
    }

    pub fn awaits(&self, job: &Job, now: Time) -> bool {
        let is_silent =
            |(heard_at, end): &(Time, Option<_>)| end.is_none() && now.since(*heard_at) > SILENCE;
        id_of(job).is_some_and(|id| self.uploads.get(id).is_none_or(is_silent))
    }

    pub fn evict_pieces(&mut self) {
        self.pieces.clear();
    }
}

/// Gives the pieces that the job then copies.
pub async fn open(world: &World, job: &Job) -> Result<Vec<Piece>, UploadError> {
    let Some(id) = id_of(job) else { return Ok(Vec::new()) };
    loop {
        {
            let stored = &mut world.facts().stored;
            match stored.uploads.get(id).and_then(|(_, end)| end.clone()) {
                Some(tree) if tree.listing.iter().all(|piece| stored.pieces.contains(&piece.0)) => {
                    return Ok(tree.listing);
                }
                Some(_) => drop(stored.uploads.remove(id)),
                None => {}
            }
            if stored.awaits(job, world.now()) {
                return Err(UploadError::Awaited);
            }
        }
        sleep(GLANCE).await;
    }
}

/// Sends the job's tree each time the pool asks for it.
pub async fn serve(world: &Arc<World>, job: &Job) {
    let uploader = Uploader::new(Caller(Arc::clone(world)));
    loop {
        let is_asked = world.facts().asked_to_upload.remove(&job.id);
        if is_asked {
            let mut tree = UploadedTree::default();
            tree.listing = pieces_of(job);
            let batches =
                pieces_of(job).into_iter().map(|piece| Part::Pieces(vec![(piece, vec![0])]));
            let parts = stream::iter(batches.chain([Part::End(Ok(tree))])).then(async |part| {
                world.pause(300).await;
                part
            });
            let _ = uploader.send(&job.id, &job.sources[0], parts).await;
        }
        sleep(GLANCE).await;
    }
}
