mod broker;
mod engine;
mod examples;
mod monitoring;
mod security;
