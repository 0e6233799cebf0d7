//! Which broker, and which pool on it.

use std::path::PathBuf;

use longshore_messages::{Answer, Call, Pool};

use crate::{
    call::Caller,
    cli::exit::CliError,
    serve::broker::{Address, BrokerError, Calling, Client, TlsFiles},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Broker")]
pub struct BrokerArgs {
    /// amqp[s]://USER:PASSWORD@HOST:PORT/VHOST
    #[arg(
        long,
        env = "LONGSHORE_AMQP_URL",
        hide_env_values = true,
        value_name = "URL",
        default_value = "amqp://127.0.0.1:5672"
    )]
    amqp_url: String,
    /// A file with the URL, which keeps the password out of the process list; wins over --amqp-url
    #[arg(long, env = "LONGSHORE_AMQP_URL_FILE", value_name = "FILE")]
    amqp_url_file: Option<PathBuf>,
    /// A private CA to trust for amqps (PEM)
    #[arg(long, env = "LONGSHORE_AMQP_CA", value_name = "FILE")]
    amqp_ca: Option<PathBuf>,
    /// A client certificate for amqps (PEM)
    #[arg(long, env = "LONGSHORE_AMQP_CERT", value_name = "FILE", requires = "amqp_key")]
    amqp_cert: Option<PathBuf>,
    /// The client certificate's key (PEM)
    #[arg(long, env = "LONGSHORE_AMQP_KEY", value_name = "FILE", requires = "amqp_cert")]
    amqp_key: Option<PathBuf>,
    /// The pool: the workers of one host
    #[arg(long, env = "LONGSHORE_POOL", default_value_t)]
    pub pool: Pool,
}

impl BrokerArgs {
    pub fn address(&self) -> Result<Address, BrokerError> {
        let tls = TlsFiles {
            ca: self.amqp_ca.clone(),
            cert_and_key: self.amqp_cert.clone().zip(self.amqp_key.clone()),
        };
        match &self.amqp_url_file {
            Some(file) => Address::from_file(file, &tls),
            None => Address::new(&self.amqp_url, &tls),
        }
    }

    pub async fn caller(&self) -> Result<Caller<Calling>, BrokerError> {
        Calling::connect(self.address()?, &self.pool).await.map(Caller)
    }

    /// Asks one question, and does not wait for a pool that is seen to have no worker.
    pub async fn ask(&self, call: &Call) -> Result<Answer, CliError> {
        let caller = self.caller().await?;
        let answer = match caller.0.lacks_workers().await {
            true => Err(CliError::Unavailable(format!(
                "pool `{}` has no worker to ask; start one",
                self.pool
            ))),
            false => caller.ask(call).await.map_err(CliError::from),
        };
        caller.0.close().await;
        answer
    }

    pub async fn connect(&self, purpose: &str) -> Result<Client, BrokerError> {
        Client::connect(&self.address()?, &self.pool, purpose).await
    }
}
