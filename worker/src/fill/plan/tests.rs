//! The planner as a table and as properties. No engine is needed.

use std::path::Path;

use longshore_messages::{Owner, Route, Transport};
use proptest::{prelude::*, sample::select};

use super::{Cause, decide};
use crate::{
    engine::{Mount, MountKind, Privilege, State},
    fill::{
        rootfs::{NoAccess, WritableMounts},
        transport::{
            self, ContainerFacts, Destination, Emptying, Facts, Flavor, MountBelow, Obstacle,
            Reach, TarFacts, TarProbe, TreeFacts,
        },
    },
};

const ROOT: Owner = Owner { uid: 0, gid: 0 };
const AGENT: Owner = Owner { uid: 1000, gid: 1000 };

/// A small directory for a new `/srv/app`, in a running container with GNU tar and a root user.
fn ordinary() -> Facts {
    Facts {
        requested: Transport::Auto,
        replaces: false,
        may_write_to_host: false,
        owner: ROOT,
        tree: TreeFacts { is_directory: true, entries: 10, ..TreeFacts::default() },
        container: ContainerFacts {
            state: State::Running,
            privilege: Privilege::Root,
            is_hidden: false,
            do_uploads_cross_mounts: true,
            has_headroom: true,
            has_guest: false,
        },
        dest: Destination {
            path: "/srv/app".into(),
            missing_names: 1,
            existing_mode: None,
            mount: Mount::new("/", MountKind::Storage, true),
            upload_levels: vec![0, 1, 2],
            mounts_below: Vec::new(),
            system_directories: Vec::new(),
            new_system_directories: Vec::new(),
            has_repository: false,
            is_known_empty: false,
        },
        tar: tar(Flavor::Gnu, ROOT),
        direct: Err(NoAccess::NotGranted),
    }
}

fn tar(flavor: Flavor, user: Owner) -> TarProbe {
    TarProbe::Found(TarFacts { flavor, user, is_privileged: user == ROOT, has_shell: true })
}

fn below(kind: MountKind, is_file: bool, reach: Reach) -> Vec<MountBelow> {
    vec![MountBelow { mount: Mount::new("below", kind, true), is_file, reach }]
}

type Change = fn(&mut Facts);

const LARGE: Change = |facts| facts.tree.entries = 4000;
const EXISTING: Change =
    |facts| (facts.dest.existing_mode, facts.dest.missing_names) = (Some(0o755), 0);
const TMPFS: Change = |facts| facts.dest.mount = Mount::new("/srv", MountKind::Tmpfs, true);
const BIND: Change = |facts| facts.dest.mount = Mount::new("/srv", MountKind::Bind, true);
const HOST_WRITES: Change = |facts| facts.may_write_to_host = true;
const STOPPED: Change = |facts| facts.container.state = State::Stopped;
const BUSYBOX: Change = |facts| facts.tar = tar(Flavor::Busybox, ROOT);
const AS_AGENT: Change = |facts| (facts.tar, facts.owner) = (tar(Flavor::Gnu, AGENT), AGENT);
const READ_ONLY_DIRECTORIES: Change = |facts| facts.tree.has_read_only_directories = true;
const REPLACE: Change = |facts| facts.replaces = true;
const MOUNT_POINT: Change = |facts| facts.dest.mount.path = "/srv/app".into();
const ASK_ARCHIVE: Change = |facts| facts.requested = Transport::Archive;
const ASK_EXEC: Change = |facts| facts.requested = Transport::Exec;
const DIRECT: Change = |facts| facts.direct = Ok(WritableMounts::default());
const GUEST: Change = |facts| facts.container.has_guest = true;
const CRAMPED: Change = |facts| facts.container.has_headroom = false;
const ASK_DIRECT: Change = |facts| facts.requested = Transport::Direct;
const VOLUME_ON_READ_ONLY_ROOT: Change = |facts| facts.dest.upload_levels = vec![0, 1];

fn changed(changes: &[Change]) -> Facts {
    let mut facts = ordinary();
    changes.iter().for_each(|change| change(&mut facts));
    facts
}

#[test]
fn these_facts_give_these_transports() {
    use Route::{Archive, Direct, Exec, Guest};
    let table: &[(&[Change], Route, Option<Route>)] = &[
        (&[], Archive, None),
        (&[DIRECT], Direct, None),
        (&[DIRECT, LARGE, EXISTING], Direct, None),
        (&[DIRECT, TMPFS, |facts| facts.tar = TarProbe::NotAsked], Direct, None),
        (&[DIRECT, ASK_DIRECT], Direct, None),
        (&[GUEST, DIRECT], Direct, None),
        (&[GUEST], Guest, Some(Archive)),
        (&[GUEST, LARGE], Exec, Some(Archive)),
        (&[GUEST, LARGE, BUSYBOX], Guest, Some(Archive)),
        (&[GUEST, CRAMPED], Guest, Some(Archive)),
        (&[GUEST, CRAMPED, LARGE], Archive, None),
        (&[GUEST, STOPPED], Archive, None),
        (&[GUEST, ASK_ARCHIVE], Archive, None),
        (&[DIRECT, ASK_ARCHIVE], Archive, None),
        (&[LARGE, |facts| facts.direct = Err(NoAccess::NotVisible)], Exec, Some(Archive)),
        (&[|facts| facts.tree.entries = 3999], Archive, None),
        (&[LARGE], Exec, Some(Archive)),
        (&[LARGE, AS_AGENT], Exec, Some(Archive)),
        (&[LARGE, READ_ONLY_DIRECTORIES], Exec, Some(Archive)),
        (&[LARGE, READ_ONLY_DIRECTORIES, AS_AGENT], Archive, None),
        (&[LARGE, AS_AGENT, |facts| facts.owner = ROOT], Archive, None),
        (&[LARGE, EXISTING], Archive, None),
        (&[LARGE, STOPPED], Archive, None),
        (&[LARGE, BUSYBOX], Archive, None),
        (&[LARGE, |facts| facts.container.state = State::Paused], Archive, None),
        (&[LARGE, CRAMPED], Archive, None),
        (&[LARGE, |facts| facts.tar = TarProbe::Unusable(String::new())], Archive, None),
        (&[LARGE, ASK_ARCHIVE], Archive, None),
        (&[LARGE, ASK_EXEC], Exec, None),
        (&[LARGE, TMPFS], Exec, None),
        (&[TMPFS, BUSYBOX], Exec, None),
        (&[|facts| facts.container.is_hidden = true], Exec, None),
        (
            &[|facts| facts.dest.mounts_below = below(MountKind::Tmpfs, false, Reach::Directory)],
            Exec,
            None,
        ),
        (
            &[|facts| facts.dest.mounts_below = below(MountKind::Tmpfs, false, Reach::Nothing)],
            Archive,
            None,
        ),
        (
            &[|facts| facts.dest.mounts_below = below(MountKind::Bind, false, Reach::Nothing)],
            Archive,
            None,
        ),
        (&[BIND, HOST_WRITES], Archive, None),
        (&[VOLUME_ON_READ_ONLY_ROOT, |facts| facts.tree.links_climb = 1], Archive, None),
        (&[VOLUME_ON_READ_ONLY_ROOT, |facts| facts.tree.links_climb = 2], Exec, None),
    ];
    for (row, (changes, route, fallback)) in table.iter().enumerate() {
        let plan = decide(&changed(changes)).unwrap();
        let found = (&plan.route, plan.fallback.as_ref().map(|(route, _)| route));
        assert_eq!(found, (route, fallback.as_ref()), "row {row}: {plan}");
    }
}

#[test]
fn these_facts_are_refused_for_these_reasons() {
    let on_tmpfs = (Route::Archive, Obstacle::OnTmpfs);
    let not_granted = (Route::Direct, Obstacle::NoAccess(NoAccess::NotGranted));
    let not_given = Obstacle::CannotGiveAway { user: AGENT, owner: ROOT };
    let table: Vec<(&[Change], Cause)> = vec![
        (&[BIND], Cause::BindMount),
        (&[BIND, DIRECT], Cause::BindMount),
        (&[ASK_DIRECT], Cause::NoTransport(vec![not_granted.clone()])),
        (
            &[|facts| facts.dest.mounts_below = below(MountKind::Bind, false, Reach::Directory)],
            Cause::BindMount,
        ),
        (
            &[HOST_WRITES, |facts| {
                facts.dest.mounts_below = below(MountKind::Bind, true, Reach::Other)
            }],
            Cause::MountedFile,
        ),
        (&[|facts| facts.dest.mount.is_writable = false], Cause::ReadOnly),
        (&[|facts| facts.dest.mount.kind = MountKind::Provided], Cause::Provided),
        (&[REPLACE, |facts| facts.dest.path = "/etc/app".into()], Cause::SystemDirectory),
        (&[REPLACE, EXISTING, MOUNT_POINT, STOPPED], Cause::CannotEmpty(Obstacle::Stopped)),
        (&[REPLACE, EXISTING, MOUNT_POINT, ASK_ARCHIVE], Cause::CannotEmpty(Obstacle::RunsNothing)),
        (
            &[ASK_ARCHIVE, |facts| {
                facts.container.do_uploads_cross_mounts = false;
                facts.dest.mounts_below = below(MountKind::Storage, false, Reach::Directory);
            }],
            Cause::NoTransport(vec![(Route::Archive, Obstacle::UnseenMountBelow)]),
        ),
        (&[TMPFS, ASK_ARCHIVE], Cause::NoTransport(vec![on_tmpfs.clone()])),
        (
            &[TMPFS, STOPPED],
            Cause::NoTransport(vec![not_granted, on_tmpfs, (Route::Exec, Obstacle::Stopped)]),
        ),
        (
            &[ASK_EXEC, AS_AGENT, |facts| facts.owner = ROOT],
            Cause::NoTransport(vec![(Route::Exec, not_given)]),
        ),
    ];
    for (row, (changes, cause)) in table.into_iter().enumerate() {
        assert_eq!(decide(&changed(changes)).unwrap_err().cause, cause, "row {row}");
    }
}

#[test]
fn these_facts_have_dest_emptied_in_these_ways() {
    let table: &[(&[Change], Option<Emptying>)] = &[
        (&[EXISTING], None),
        (&[REPLACE], None),
        (&[REPLACE, EXISTING, MOUNT_POINT, DIRECT], Some(Emptying::Direct)),
        (&[REPLACE, EXISTING, DIRECT, ASK_ARCHIVE], Some(Emptying::Engine)),
        (&[REPLACE, EXISTING], Some(Emptying::FindOrEngine)),
        (&[REPLACE, EXISTING, STOPPED], Some(Emptying::Engine)),
        (&[REPLACE, EXISTING, ASK_ARCHIVE], Some(Emptying::Engine)),
        (&[REPLACE, EXISTING, TMPFS], Some(Emptying::Find)),
        (&[REPLACE, EXISTING, BIND, HOST_WRITES], Some(Emptying::Find)),
        (&[REPLACE, EXISTING, MOUNT_POINT], Some(Emptying::Find)),
        (
            &[REPLACE, EXISTING, MOUNT_POINT, STOPPED, |facts| facts.dest.is_known_empty = true],
            None,
        ),
    ];
    for (row, (changes, emptying)) in table.iter().enumerate() {
        assert_eq!(decide(&changed(changes)).unwrap().emptying, *emptying, "row {row}");
    }
}

#[test]
fn a_plan_says_where_and_how_it_unpacks() {
    let table: &[(&[Change], &str)] = &[
        (&[], "the engine unpacks in /srv"),
        (&[|facts| facts.tree.links_climb = 9], "the engine unpacks in /"),
        (&[EXISTING, |facts| facts.dest.upload_levels = vec![0]], "the engine unpacks in /srv/app"),
        (
            &[LARGE],
            "GNU tar unpacks in /srv/app as 0:0, in several streams, after the engine has prepared the directory",
        ),
        (
            &[LARGE, |facts| facts.tree.has_hard_links = true],
            "GNU tar unpacks in /srv/app as 0:0, after the engine has prepared the directory",
        ),
        (&[TMPFS, |facts| facts.tree.is_directory = false], "GNU tar unpacks in /srv as 0:0"),
        (&[TMPFS, EXISTING, AS_AGENT], "GNU tar unpacks in /srv/app as 1000:1000"),
        (
            &[TMPFS, BUSYBOX, |facts| (facts.owner, facts.tree.has_symlinks) = (AGENT, true)],
            "busybox tar unpacks in /srv/app as 1000:1000, after it has prepared the directory",
        ),
    ];
    for (changes, expected) in table {
        assert_eq!(decide(&changed(changes)).unwrap().layout.to_string(), *expected);
    }
}

fn any_mount() -> impl Strategy<Value = Mount> {
    use MountKind::{Bind, Provided, Storage, Tmpfs};
    let kind = select(vec![Storage, Storage, Storage, Tmpfs, Tmpfs, Bind, Provided]);
    (select(vec!["/", "/a"]), kind, prop::bool::weighted(0.9))
        .prop_map(|(path, kind, is_writable)| Mount::new(path, kind, is_writable))
}

prop_compose! {
    fn any_destination()(
        depth in 1..5_usize,
        missing_names in 0..5_usize,
        exists in any::<bool>(),
        mount in any_mount(),
        levels in prop::array::uniform5(prop::bool::weighted(0.7)),
        mounts in prop::collection::vec((any_mount(), any::<bool>(), select(vec![Reach::Nothing, Reach::Directory, Reach::Other])), 0..2),
    ) -> Destination {
        let below = |(mount, is_file, reach)| MountBelow { mount: Mount { path: "below".into(), ..mount }, is_file, reach };
        Destination {
            path: "/a".repeat(depth).into(),
            missing_names: if exists { 0 } else { missing_names.min(depth) },
            existing_mode: exists.then_some(0o755),
            mount,
            upload_levels: (0..=depth).filter(|&level| levels[level]).collect(),
            mounts_below: mounts.into_iter().map(below).collect(),
            ..ordinary().dest
        }
    }
}

prop_compose! {
    fn any_facts()(
        requested in select(vec![Transport::Auto, Transport::Archive, Transport::Exec, Transport::Direct]),
        (owner, user) in (select(vec![ROOT, AGENT]), select(vec![ROOT, AGENT])),
        state in select(vec![State::Running, State::Running, State::Paused, State::Stopped]),
        (entries, links_climb) in (select(vec![0, 3999, 4000, u64::MAX]), 0..6_usize),
        (flavor, probe) in (select(vec![Flavor::Gnu, Flavor::Busybox]), 0..5),
        flags in any::<[bool; 11]>(),
        dest in any_destination(),
    ) -> Facts {
        let [is_directory, has_symlinks, has_hard_links, has_read_only_directories, rest @ ..] = flags;
        let [is_hidden, has_headroom, may_write_to_host, has_capabilities, has_shell, replaces, is_reached] = rest;
        let is_privileged = user == ROOT && has_capabilities;
        Facts {
            requested,
            replaces: replaces && is_directory,
            may_write_to_host,
            owner,
            tree: TreeFacts { is_directory, entries, bytes: 0, has_symlinks, has_hard_links, has_read_only_directories, links_climb },
            container: ContainerFacts { state, is_hidden, has_headroom, ..ordinary().container },
            dest,
            direct: match state {
                State::Stopped => Err(NoAccess::Stopped),
                _ if is_reached && !is_hidden => Ok(WritableMounts::default()),
                _ => Err(NoAccess::NotVisible),
            },
            tar: match probe {
                0 => TarProbe::NotAsked,
                1 => TarProbe::Unusable("none".to_owned()),
                _ => TarProbe::Found(TarFacts { flavor, user, is_privileged, has_shell }),
            },
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn all_facts_give_a_plan_or_a_refusal_with_a_reason(facts in any_facts()) {
        match decide(&facts) {
            Ok(plan) => {
                let asked = transport::offers(&facts).into_iter().find(|offer| offer.name == facts.requested);
                prop_assert!(asked.is_none_or(|asked| asked.route == plan.route && plan.fallback.is_none()));
            }
            Err(refusal) => {
                prop_assert!(refusal.path.starts_with(&facts.dest.path));
                prop_assert_ne!(refusal.cause, Cause::NoTransport(Vec::new()));
            }
        }
    }

    #[test]
    fn auto_refuses_only_what_no_transport_can_serve(facts in any_facts()) {
        let serves = |requested| decide(&Facts { requested, ..facts.clone() }).is_ok();
        let some_transport_serves = transport::offers(&facts).iter().any(|offer| serves(offer.name));
        prop_assert!(serves(Transport::Auto) || !some_transport_serves);
        // With `replace` it can serve more, since only `auto` pairs `find` with `archive`.
        prop_assert!(!serves(Transport::Auto) || some_transport_serves || facts.replaces);
    }

    #[test]
    fn no_plan_writes_where_it_may_not_or_where_nobody_would_see_it(facts in any_facts()) {
        let Ok(plan) = decide(&facts) else { return Ok(()) };
        let uses = |route: Route| plan.route == route || plan.fallback.iter().any(|(other, _)| *other == route);
        let written = facts.dest.reached_mounts().map(|below| &below.mount).chain([&facts.dest.mount]);
        for mount in written {
            prop_assert!(mount.is_writable && mount.kind != MountKind::Provided);
            prop_assert!(mount.kind != MountKind::Bind || facts.may_write_to_host);
            prop_assert!(mount.kind != MountKind::Tmpfs || !uses(Route::Archive));
        }
        prop_assert!(plan.emptying.is_none() || facts.replaces);
        prop_assert!(plan.emptying.is_none_or(|way| matches!(way, Emptying::Direct | Emptying::Find) || facts.dest.mounts_below.is_empty()));
        prop_assert!(!(facts.container.is_hidden && uses(Route::Archive)));
        prop_assert!(facts.container.state == State::Running || !uses(Route::Exec));
        prop_assert!(facts.tree.is_directory || facts.dest.path != Path::new(&facts.dest.mount.path));
    }
}
