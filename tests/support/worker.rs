//! A worker process.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Command,
};

use rustix::process::Signal;
use serde_json::Value;

use crate::{Json, Run, Running, wait_for, wait_until};

pub struct Worker {
    pub process: Running,
    pub address: String,
}

/// The status and the body; `None` if nothing listens.
pub fn http_get(address: &str, route: &str) -> Option<(u16, String)> {
    let (mut stream, mut response) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "GET {route} HTTP/1.0\r\nHost: {address}\r\n\r\n").ok()?;
    stream.read_to_string(&mut response).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
}

impl Worker {
    /// Returns once it listens. It must log JSON.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let mut process = command.start();
        let first_log: Value = wait_for("the worker's first log line", || {
            let has_ended = process.has_ended();
            let log =
                process.stderr().lines().next().and_then(|line| serde_json::from_str(line).ok());
            assert!(log.is_some() || !has_ended, "the worker did not start");
            log
        });
        Self { address: first_log.text("/listen").to_owned(), process }
    }

    #[track_caller]
    pub fn ready(command: &mut Command) -> Self {
        let worker = Self::start(command);
        worker.wait_until_ready();
        worker
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait_until("/readyz to answer 200", || {
            http_get(&self.address, "/readyz").is_some_and(|(status, _)| status == 200)
        });
    }

    #[track_caller]
    pub fn wait_until_not_ready(&self, reason: &str) {
        wait_until(reason, || matches!(self.get("/readyz"), (503, body) if body.contains(reason)));
    }

    #[track_caller]
    pub fn get(&self, route: &str) -> (u16, String) {
        http_get(&self.address, route).expect("the worker does not answer")
    }

    /// The sum of the series that begin with `series`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let (_, page) = self.get("/metrics");
        let values: Vec<f64> = page
            .lines()
            .filter(|line| line.starts_with(series))
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .collect();
        assert!(!values.is_empty(), "no {series} in\n{page}");
        values.iter().sum()
    }

    #[track_caller]
    pub fn wait_for_metric(&self, series: &str, value: f64) {
        wait_until(&format!("{series} to be {value}"), || self.metric(series) == value);
    }

    /// The log lines with this message.
    pub fn logged(&self, message: &str) -> Vec<Value> {
        let stderr = self.process.stderr();
        let lines = stderr.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.filter(|line| line["message"] == message).collect()
    }

    pub fn peak_memory_mib(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.pid())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        peak.unwrap().trim().parse::<u64>().unwrap().div_ceil(1024)
    }

    #[track_caller]
    pub fn stop(&mut self) {
        self.process.signal(Signal::TERM);
        self.process.finish().ok();
    }
}
