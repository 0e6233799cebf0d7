//! Finds the files of a checkout that stand for files in Git LFS.

use std::{
    fs::File,
    io::{BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::atomic::AtomicU64,
};

use super::{Fault, Fetch, lfs::Pointer, program::Program, work_tree::check_own};
use crate::{
    blocking,
    source::{cache::InUse, tree},
};

const MAX_POINTER_BYTES: u64 = 1024;
/// No more pointers than this are in memory at once.
const BATCH_SIZE: usize = 500;

/// The pointers of one checkout, to be read in batches.
pub(super) struct Pointers {
    pub work_tree: PathBuf,
    /// Its content lists the paths that have the attribute `filter=lfs`.
    scratch: InUse,
    offset: u64,
}

impl Pointers {
    pub async fn find(fetch: &Fetch<'_>, work_tree: &Path) -> Result<Self, Fault> {
        let scratch = fetch.origins.cache.scratch()?;
        let mut paths = BufWriter::new(File::create(scratch.content())?);
        let note = |path: &[u8]| Ok(paths.write_all(&[path, b"\0"].concat())?);
        let git = Program::git(&work_tree.join(".git")).work_tree(work_tree);
        let listing = git.args(["ls-files", "-z", "--", ":(attr:filter=lfs)"]);
        listing.records(0, &AtomicU64::default(), note).await?;
        paths.flush()?;
        Ok(Self { work_tree: work_tree.to_owned(), scratch, offset: 0 })
    }

    /// `None` after the last. A batch is never empty.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Pointer>>, Fault> {
        let mut paths = BufReader::new(File::open(self.scratch.content())?);
        paths.seek(SeekFrom::Start(self.offset))?;
        let work_tree = self.work_tree.clone();
        let reading = blocking::run(move |stop| {
            let lines = (&mut paths).split(0).take_while(|_| !stop.is_cancelled());
            let pointers = lines.map(|path| read(&work_tree, path?)).filter_map(Result::transpose);
            let batch = pointers.take(BATCH_SIZE).collect::<Result<Vec<_>, _>>()?;
            Ok::<_, Fault>((batch, paths.stream_position()?))
        });
        let (batch, offset) = reading.await?;
        self.offset = offset;
        Ok((!batch.is_empty()).then_some(batch))
    }

    /// The size of all the files that they stand for. The next batch is the first again.
    pub async fn total_size(&mut self) -> Result<u64, Fault> {
        let mut total = 0_u64;
        self.offset = 0;
        while let Some(batch) = self.next_batch().await? {
            total = batch.iter().map(|pointer| pointer.size).fold(total, u64::saturating_add);
        }
        self.offset = 0;
        Ok(total)
    }
}

/// `None` if something else is at `path`.
fn read(work_tree: &Path, path: Vec<u8>) -> Result<Option<Pointer>, Fault> {
    let (file, mut start) = (tree::join(work_tree, &path), Vec::new());
    if !file.symlink_metadata()?.is_file() {
        return Ok(None);
    }
    check_own(&file)?;
    File::open(file)?.take(MAX_POINTER_BYTES).read_to_end(&mut start)?;
    Ok(parse(path, &String::from_utf8_lossy(&start)))
}

fn parse(path: Vec<u8>, text: &str) -> Option<Pointer> {
    let field = |name| text.lines().find_map(|line| line.strip_prefix(name));
    let is_digest = |digits: &&str| digits.len() == 64 && hex::decode(digits).is_ok();
    let sha256 = field("oid sha256:").filter(is_digest)?.to_ascii_lowercase();
    let size = field("size ")?.parse().ok()?;
    text.starts_with("version https://").then_some(Pointer { path, sha256, size })
}
