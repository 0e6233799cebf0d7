//! The metrics, the alert rules and the dashboard, against a real Prometheus.

use std::{fs, process::Command};

use longshore_tests::*;

use crate::queue::Rig;

fn dashboards(file: &str) -> String {
    fs::read_to_string(repository().join("dashboards").join(file)).unwrap()
}

fn promtool(arguments: &[&str]) -> Command {
    let mut command = Command::new("promtool");
    command.args(arguments).current_dir(repository().join("dashboards/prometheus"));
    command
}

#[test]
fn a_new_workers_metrics_pass_promtool_and_start_at_zero() {
    let pool = Pool::declared();
    let worker = pool.worker(&["--concurrency", "3"]);
    promtool(&["check", "metrics"]).run_with(worker.get("/metrics").1).ok();
    let at_zero = [
        r#"jobs_total{outcome="failed",code="no_space"}"#,
        r#"jobs_total{outcome="rejected",code="invalid_job"}"#,
        r#"compensations_total{result="pending"}"#,
        "job_duration_seconds_bucket",
        "queue_wait_seconds_bucket",
        "stage_duration_seconds_bucket",
        "imported_bytes_total",
        "imported_files_total",
        "jobs_in_flight",
        "retries_total",
        "pending_removals",
        "backpressure_seconds_total",
    ];
    for series in at_zero {
        assert_eq!(worker.metric(&format!("longshore_{series}")), 0., "{series}");
    }
    let at_one = ["broker_up", "engine_up", "ready", "build_info"]
        .map(|name| worker.metric(&format!("longshore_{name}")));
    assert_eq!((at_one, worker.metric("longshore_concurrency_limit")), ([1.; 4], 3.));
}

#[test]
fn every_alert_fires_stays_quiet_and_has_a_runbook_entry() {
    promtool(&["test", "rules", "alerts.test.yml"]).run().ok();
    let (cases, runbook) = (
        dashboards("prometheus/alerts.test.yml"),
        fs::read_to_string(repository().join("docs/runbook.md")).unwrap(),
    );
    let rules = dashboards("prometheus/alerts.yml");
    let alerts: Vec<_> =
        rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(alerts.len() >= 7);
    for alert in alerts {
        let marker = format!("alertname: {alert}\n");
        let quiet: Vec<_> = cases
            .split(&marker)
            .skip(1)
            .map(|rest| rest.trim_start().starts_with("exp_alerts: []"))
            .collect();
        assert!(
            quiet.contains(&true)
                && quiet.contains(&false)
                && runbook.contains(&format!("## {alert}\n")),
            "{alert}"
        );
    }
}

/// Without a `displayName`, Grafana hides the name of such a panel's only series.
#[test]
fn a_gauge_that_is_split_by_a_label_always_shows_it() {
    let dashboard: Value = serde_json::from_str(&dashboards("grafana/longshore.json")).unwrap();
    let mut checked = 0;
    for panel in dashboard["panels"].as_array().unwrap() {
        if matches!(panel.text("/type"), "bargauge" | "gauge" | "stat")
            && let Some(label) = panel["targets"][0]["legendFormat"].as_str()
            && let Some(label) = label.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"))
        {
            let shown = &panel["fieldConfig"]["defaults"]["displayName"];
            assert_eq!(*shown, format!("${{__field.labels.{label}}}"));
            checked += 1;
        }
    }
    assert!(checked > 0);
}

#[test]
fn every_panel_and_alert_finds_its_data() {
    let (broker_port, port, scratch) = (free_port(), free_port(), Tree::empty());
    let settings = format!(
        "prometheus.tcp.ip = 127.0.0.1\nprometheus.tcp.port = {broker_port}\ncollect_statistics_interval = 500"
    );
    let broker = PrivateBroker::start(&[
        ("extra.conf", &settings),
        ("enabled_plugins", "[rabbitmq_prometheus]."),
    ]);
    let rig = Rig::on(Pool::on(&broker.url), &Engine::default());
    let (worker, sandbox) = (rig.worker(&["--allow-image", BUSYBOX]), Sandbox::reserve());
    // The shipped configuration, with its addresses and its pace changed.
    let discovery =
        "dns_sd_configs: [{ names: [worker], type: A, port: 9464, refresh_interval: 10s }]";
    let config = dashboards("prometheus/prometheus.yml")
        .replace(discovery, &format!("static_configs: [{{ targets: ['{}'] }}]", worker.address))
        .replace("rabbitmq:15692", &format!("127.0.0.1:{broker_port}"))
        .replace("interval: 10s", "interval: 1s");
    scratch.file("prometheus.yml", config).file("alerts.yml", dashboards("prometheus/alerts.yml"));
    let address = format!("127.0.0.1:{port}");
    let _prometheus = Command::new("prometheus")
        .args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address",
            &address,
        ])
        .current_dir(scratch.path())
        .start();
    let has_data = |query: &str| {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let answer = http_get(&address, &format!("/api/v1/query?query={encoded}"))
            .and_then(|(_, body)| serde_json::from_str::<Value>(&body).ok());
        answer.is_some_and(|answer| {
            answer["data"]["result"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|series| series["value"][1] != "NaN")
        })
    };
    wait_until("a first scrape", || has_data("longshore_ready"));
    for job in [rig.job(), rig.job().with("owner", "nobody")] {
        rig.pool.command(&["submit", "--job", "-"]).run_with(job.to_string());
    }
    rig.pool.publish_raw(b"junk", Default::default());
    rig.pool.run(&creating(&sandbox).with("id", "called")).assert_succeeded();
    rig.pool.command(&["exec", "called", "--", "true"]).run().ok();

    let dashboard: Value = serde_json::from_str(&dashboards("grafana/longshore.json")).unwrap();
    let panels: Vec<_> = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|panel| panel["type"] != "row")
        .collect();
    assert!(panels.len() >= 12);
    for panel in panels {
        assert!(
            !panel.text("/description").is_empty()
                && !panel.text("/fieldConfig/defaults/unit").is_empty()
        );
        assert_eq!(panel.text("/datasource/uid"), "${datasource}");
        for target in panel["targets"].as_array().unwrap() {
            let query = target
                .text("/expr")
                .replace("$pool", &rig.pool.name)
                .replace("$__rate_interval", "5m")
                .replace("$__range", "1h");
            wait_until(&query, || has_data(&query));
        }
    }
    // The rules' own tests feed them made-up series; these are the real names.
    let rules = dashboards("prometheus/alerts.yml");
    let words = rules.split(|character: char| !character.is_alphanumeric() && character != '_');
    for metric in
        words.filter(|word| word.starts_with("longshore_") || word.starts_with("rabbitmq_"))
    {
        wait_until(metric, || has_data(metric));
    }
}
