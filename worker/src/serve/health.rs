//! `/metrics`, `/healthz` and `/readyz`: whether the worker can do its job right now.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use strum::IntoEnumIterator;
use tokio::net::TcpListener;

use super::broker::Broker;
use crate::{
    job::WaitReason,
    sandbox::Sandbox,
    schedule::Core,
    snapshot,
    supervisor::Supervisor,
    telemetry::metrics::{self, Exporter, Gauges},
};

const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Health {
    pub core: Arc<Core>,
    pub broker: Arc<Broker>,
    pub supervisor: Supervisor,
    pub exporter: Exporter,
}

impl Health {
    pub async fn serve(self, listener: TcpListener) {
        let alive =
            async |State(health): State<Self>| answer("alive", why_not_alive(&health.supervisor));
        let ready = async |State(health): State<Self>| {
            health.core.context().monitor.doubt();
            answer("ready", health.why_not_ready())
        };
        let routes = Router::new()
            .route("/metrics", get(scrape))
            .route("/healthz", get(alive))
            .route("/readyz", get(ready));
        if let Err(error) = axum::serve(listener, routes.with_state(self)).await {
            tracing::error!(%error, "cannot serve metrics");
        }
    }

    /// Names the processes that hold the pool up, in the log and in a metric.
    pub async fn keep_watching(self) -> Infallible {
        let mut known: Vec<String> = Vec::new();
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            self.exporter.run_upkeep();
            let stuck = self.core.context().ledger.stuck_processes().await;
            for holder in stuck.iter().filter(|holder| !known.contains(&holder.process)) {
                tracing::error!(
                    locks = holder.locks.join(", "),
                    "{holder} seems frozen; resume or kill it"
                );
            }
            known.iter().for_each(|process| metrics::stuck(process, false));
            known = stuck.into_iter().map(|holder| holder.process).collect();
            known.iter().for_each(|process| metrics::stuck(process, true));
        }
    }

    fn why_not_ready(&self) -> Option<String> {
        let (context, broker) = (self.core.context(), &self.broker);
        let reasons = [
            (self.core.is_draining(), "shutting down"),
            (!broker.is_connected(), "not connected to the broker"),
            (!context.monitor.health().is_up, "the container engine does not answer"),
            (!broker.is_consuming(), "not consuming"),
            (broker.is_stuck(), "the broker does not take events: an alarm, or a full queue"),
            (context.ledger.is_failing(), "the ledger cannot be written"),
        ];
        why_not_alive(&self.supervisor).or(reasons
            .into_iter()
            .find_map(|(applies, reason)| applies.then(|| reason.to_owned())))
    }
}

fn why_not_alive(supervisor: &Supervisor) -> Option<String> {
    supervisor.dead_task().map(|name| format!("the task `{name}` has died; restart the worker"))
}

fn answer(state: &str, why_not: Option<String>) -> (StatusCode, String) {
    match why_not {
        None => (StatusCode::OK, format!("{state}\n")),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("not {state}: {reason}\n")),
    }
}

/// The gauges from the ledger keep their values if that cannot be read.
async fn scrape(State(health): State<Health>) -> impl IntoResponse {
    let context = health.core.context();
    metrics::set_gauges(&Gauges {
        broker_up: health.broker.is_connected(),
        engine_up: context.monitor.health().is_up,
        ready: health.why_not_ready().is_none(),
        jobs_in_flight: health.core.jobs_in_flight(),
    });
    let _ = context.ledger.try_read(|tables| {
        let sandboxes = tables.present_sandboxes()?;
        let count = |is_counted: &dyn Fn(&Sandbox) -> bool| {
            sandboxes.iter().filter(|it| is_counted(it)).count() as u32
        };
        metrics::pending_removals(count(&Sandbox::is_pending_removal));
        metrics::sandboxes(count(&Sandbox::has_place), count(&|it| it.is_overdue(tables.now)));
        let listed = snapshot::leases::describe(tables, &tables.snapshots()?)?;
        metrics::snapshots(&listed, snapshot::leases::bytes_taken(tables)?);
        for reason in WaitReason::iter().filter(|reason| *reason != WaitReason::Duplicate) {
            metrics::waiting(reason.as_str(), tables.count_waiting(reason)?);
        }
        Ok(())
    });
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], health.exporter.render())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_worker_is_not_alive_once_one_of_its_loops_has_died() {
        let supervisor = Supervisor::default();
        assert_eq!(answer("alive", why_not_alive(&supervisor)).0, StatusCode::OK);
        supervisor.keep_running("reconciler", async { panic!("a bug") });
        supervisor.death().await;
        let (status, text) = answer("alive", why_not_alive(&supervisor));
        assert!(status == StatusCode::SERVICE_UNAVAILABLE && text.contains("`reconciler`"));
    }
}
