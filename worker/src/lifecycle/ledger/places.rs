//! A pool's capacity. A `create` job holds a place from its turn to its verdict, and from then on
//! its container's row in `sandboxes` does.

use super::{Ledger, LedgerError};
use crate::lifecycle::Record;

impl Ledger {
    /// Saves a record that has taken a place, unless the pool is full. With `must_queue`, jobs that
    /// are parked go first. Says whether it was saved.
    pub(in crate::lifecycle) fn save_if_room(
        &self,
        record: &Record,
        limit: u32,
        must_queue: bool,
    ) -> Result<bool, LedgerError> {
        let has_room = || {
            let is_behind = must_queue && self.is_parked_except(&record.job_id)?;
            Ok(!is_behind && self.places_taken()? < limit)
        };
        // A look first, so that a full pool is not locked for writing in vain.
        Ok(has_room()?
            && self.transact(false, || Ok(has_room()? && self.write(record).map(|()| true)?))?)
    }

    pub fn places_taken(&self) -> Result<u32, LedgerError> {
        // One statement sees one state, so a place that is being handed over counts once.
        let select = "
            SELECT NULL, count(*) FROM sandboxes INDEXED BY sandboxes_alive
            WHERE pool = ?1 AND outcome IS NULL AND is_own IS NOT 0
            UNION ALL
            SELECT iif(own.key IS NULL AND cancels.id IS NOT NULL, place.job_id, NULL), 1
            FROM holdings AS place INDEXED BY holdings_of_places
            LEFT JOIN holdings AS own
                ON own.pool = ?1 AND own.job_id = place.job_id AND own.kind = 'container'
            LEFT JOIN cancels ON cancels.pool = ?1 AND cancels.id = place.job_id
            WHERE place.pool = ?1 AND place.kind = 'place'
              AND NOT EXISTS (SELECT 1 FROM sandboxes
                              WHERE pool = ?1 AND container_id = own.key AND is_own IS NOT 0)";
        let counts: Vec<(Option<String>, u32)> =
            self.rows(select, [&self.pool], |row| row.try_into())?;
        // A cancelled job will create nothing more, and its message may never come back.
        let counting = counts.iter().filter(|(cancelled, _)| {
            cancelled.as_ref().is_none_or(|job_id| self.is_running(job_id))
        });
        Ok(counting.map(|(_, count)| count).sum())
    }

    /// The jobs that hold a place.
    pub fn creators(&self) -> Result<Vec<Record>, LedgerError> {
        let condition = "pool = ?1 AND id IN (SELECT job_id FROM holdings
            INDEXED BY holdings_of_places WHERE pool = ?1 AND kind = 'place')";
        self.records(condition, [&self.pool])
    }
}
