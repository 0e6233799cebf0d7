//! `/metrics`, `/healthz` and `/readyz`.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use tokio::net::TcpListener;

use super::Worker;
use crate::telemetry::metrics::Exporter;

const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(super) async fn serve(listener: TcpListener, worker: Arc<Worker>, exporter: Exporter) {
    let metrics = {
        let (worker, exporter) = (Arc::clone(&worker), exporter.clone());
        async move || {
            worker.update_gauges().await;
            ([(CONTENT_TYPE, "text/plain; version=0.0.4")], exporter.render())
        }
    };
    let ready = async move || match worker.why_not_ready() {
        None => (StatusCode::OK, "ready\n".to_owned()),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {reason}\n")),
    };
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "alive\n"))
        .route("/readyz", get(ready));
    let upkeep = async {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            exporter.run_upkeep();
        }
    };
    tokio::select! {
        Err(error) = axum::serve(listener, routes).into_future() => tracing::error!(%error, "cannot serve metrics"),
        () = upkeep => {}
    }
}
