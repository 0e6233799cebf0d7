mod broker;
mod engine;
mod examples;
mod monitoring;
mod mounts;
mod registry;
mod security;
