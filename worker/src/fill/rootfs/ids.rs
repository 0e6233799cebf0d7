//! From a container's user and group ids to the host's.

use longshore_messages::Owner;

/// The default leaves every id as it is.
#[derive(Default)]
pub(super) struct IdMaps(Option<[Vec<Range>; 2]>);

struct Range {
    inside: u32,
    outside: u32,
    length: u32,
}

impl IdMaps {
    /// Takes the texts of a process's `uid_map` and `gid_map`.
    pub fn parse(maps: [&[u8]; 2]) -> Self {
        let range = |line: &str| {
            let mut numbers = line.split_whitespace().map(|word| word.parse().ok());
            Some(Range {
                inside: numbers.next()??,
                outside: numbers.next()??,
                length: numbers.next()??,
            })
        };
        Self(Some(maps.map(|map| String::from_utf8_lossy(map).lines().filter_map(range).collect())))
    }

    pub fn are_remapped(&self) -> bool {
        self.0.is_some()
    }

    /// `None` if the container has no such ids.
    pub fn on_host(&self, owner: Owner) -> Option<Owner> {
        let map = |id: u32, ranges: &[Range]| {
            ranges.iter().find_map(|range| {
                let offset =
                    id.checked_sub(range.inside).filter(|offset| *offset < range.length)?;
                range.outside.checked_add(offset)
            })
        };
        let mapped = match &self.0 {
            Some([uids, gids]) => Owner { uid: map(owner.uid, uids)?, gid: map(owner.gid, gids)? },
            None => owner,
        };
        // To `chown` the largest id means "no change", which would leave a file to the host's root.
        (mapped.uid != u32::MAX && mapped.gid != u32::MAX).then_some(mapped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_outside_every_range_has_no_match_on_the_host() {
        let maps = IdMaps::parse([b" 0 1000 1\n 1 100000 65535\n", b"0 200000 10\n"]);
        let on_host = |uid, gid| maps.on_host(Owner { uid, gid }).map(|ids| (ids.uid, ids.gid));
        assert_eq!(on_host(0, 0), Some((1000, 200_000)));
        assert_eq!(on_host(65535, 9), Some((165_534, 200_009)));
        assert_eq!((on_host(65536, 0), on_host(0, 10)), (None, None));
        assert_eq!(IdMaps::default().on_host(Owner { uid: u32::MAX, gid: 0 }), None);
    }
}
