//! Whether and how the image's tar can do a copy. Nothing here does any I/O.

use std::fmt;

use super::image_tar::{Flavor, TarFacts, TarUser};
use crate::{
    engine::State,
    fill::transport::{
        Facts, Obstacle, Rank, TarProbe,
        tar::{Placement, Unpacker},
    },
    printable,
};

#[derive(Clone, Debug)]
pub struct Layout {
    pub(super) tar: TarFacts,
    pub(super) preparation: Preparation,
    pub(super) placement: Placement,
    pub(super) user: TarUser,
    /// Whether tar has to give each entry to the owner.
    pub(super) sets_owner: bool,
    /// Whether several tars may each take a share of the tree.
    pub(super) may_split: bool,
}

/// Who makes the directories down to `dest`, which the image's tar may not be allowed to make.
#[derive(Clone, Debug)]
pub(super) enum Preparation {
    None,
    ByEngine(Placement),
    ByTar(Placement),
}

pub(super) fn lay_out(facts: &Facts) -> Result<Layout, Obstacle> {
    let Facts { owner, tree, dest, .. } = facts;
    let tar = match (facts.container.state, &facts.tar) {
        (State::Stopped, _) => return Err(Obstacle::Stopped),
        (State::Paused, _) => return Err(Obstacle::Paused),
        (_, TarProbe::NotAsked) => return Err(Obstacle::TarNotAsked),
        (_, TarProbe::Unusable(found)) => return Err(Obstacle::NoTar(found.clone())),
        (_, TarProbe::Found(tar)) => *tar,
    };
    if tar.user.uid != 0 && tar.user != *owner {
        return Err(Obstacle::CannotGiveAway { user: tar.user, owner: *owner });
    }
    let user = tree_user(facts, tar);
    let runs_as_owner = user.ids.unwrap_or(tar.user) == *owner;
    Ok(Layout {
        tar,
        preparation: preparation(facts, tar)?,
        placement: dest.place_inside(tree.is_directory),
        user,
        // This spares two system calls a file. In a directory that was there before, a set-gid
        // bit could pass on another group.
        sets_owner: !(runs_as_owner && tree.is_directory && dest.is_new()),
        // A hard link needs its twin in the same archive, and one tar would make a directory
        // read-only while another still fills it.
        may_split: is_worth_the_start(facts)
            && tar.flavor == Flavor::Gnu
            && !tree.has_hard_links
            && !tree.has_read_only_directories,
    })
}

pub(super) fn rank(facts: &Facts) -> Rank {
    let gives_same_result = match facts.tar {
        TarProbe::Found(tar) => {
            tar.flavor == Flavor::Gnu
                && (tree_user(facts, tar).is_privileged || !facts.tree.has_read_only_directories)
        }
        _ => true,
    };
    if is_worth_the_start(facts) && gives_same_result { Rank::Faster } else { Rank::LastResort }
}

/// An existing `dest` would have to be listed first, and tars in a container that is near its
/// limits could get it killed.
fn is_worth_the_start(facts: &Facts) -> bool {
    facts.dest.is_new() && facts.tree.is_large() && facts.container.has_headroom
}

fn tree_user(facts: &Facts, tar: TarFacts) -> TarUser {
    // Busybox does not set the owner of a symlink, so it has to make them as their owner.
    if tar.flavor == Flavor::Busybox && facts.tree.has_symlinks && tar.user != facts.owner {
        TarUser { ids: Some(facts.owner), is_privileged: false }
    } else {
        tar.strongest_user(facts.owner)
    }
}

fn preparation(facts: &Facts, tar: TarFacts) -> Result<Preparation, Obstacle> {
    let dest = &facts.dest;
    Ok(if !facts.tree.is_directory && dest.missing_names <= 1 {
        Preparation::None
    } else if !facts.is_dest_hidden() {
        Preparation::ByEngine(dest.place_for_upload(0).ok_or(Obstacle::NoUploadDirectory)?)
    } else if dest.is_new() {
        Preparation::ByTar(dest.place_from_above())
    } else if tar.is_privileged {
        Preparation::ByTar(dest.place_inside(true))
    } else {
        Preparation::None
    })
}

impl Layout {
    pub(super) fn unpacker(&self) -> Unpacker {
        Unpacker {
            is_unprivileged: !self.user.is_privileged,
            sets_directories_early: self.tar.flavor == Flavor::Busybox,
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flavor = if self.tar.flavor == Flavor::Gnu { "GNU" } else { "busybox" };
        let (user, directory) = (self.user.ids.unwrap_or(self.tar.user), &self.placement.directory);
        write!(
            f,
            "{flavor} tar unpacks in {} as {}:{}",
            printable::path(directory),
            user.uid,
            user.gid
        )?;
        f.write_str(if self.may_split { ", in several streams" } else { "" })?;
        f.write_str(match self.preparation {
            Preparation::None => "",
            Preparation::ByEngine(_) => ", after the engine has prepared the directory",
            Preparation::ByTar(_) => ", after it has prepared the directory",
        })
    }
}
