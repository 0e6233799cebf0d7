//! The CAs that fetches trust. Git and the HTTP client read different variables, but one job can
//! need both, so each is given all of them.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

use rustls::{ClientConfig, RootCertStore, crypto::CryptoProvider};
use rustls_native_certs::{load_certs_from_paths, load_native_certs};

pub(super) const ADVICE: &str = "if the server has a private CA, name its file in SSL_CERT_FILE";

const FILE_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "GIT_SSL_CAINFO", "CURL_CA_BUNDLE"];
const DIRECTORY_VARIABLES: [&str; 2] = ["GIT_SSL_CAPATH", "SSL_CERT_DIR"];

fn paths_in(variables: &[&str]) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = Vec::new();
    for value in variables.iter().filter_map(env::var_os).filter(|value| !value.is_empty()) {
        paths.extend(std::path::absolute(value).ok().filter(|path| !paths.contains(path)));
    }
    paths
}

pub(super) fn tls_config() -> Result<ClientConfig, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(load_native_certs().certs);
    for file in paths_in(&FILE_VARIABLES) {
        roots.add_parsable_certificates(load_certs_from_paths(Some(&file), None).certs);
    }
    if let Some(directory) = paths_in(&["GIT_SSL_CAPATH"]).first() {
        roots.add_parsable_certificates(load_certs_from_paths(None, Some(directory)).certs);
    }
    let provider = CryptoProvider::get_default().ok_or(rustls::Error::General("no TLS".into()))?;
    let builder = ClientConfig::builder_with_provider(provider.clone());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

/// The variables that make git trust the same CAs. Git takes one file, so several are joined in `scratch`.
pub(super) fn git_variables(scratch: &Path) -> io::Result<Vec<(&'static str, PathBuf)>> {
    let mut files = paths_in(&FILE_VARIABLES);
    if files.len() > 1 {
        let bundles: Vec<_> = files.iter().filter_map(|file| fs::read(file).ok()).collect();
        files = vec![scratch.join("ca.pem")];
        fs::write(&files[0], bundles.join(&b'\n'))?;
    }
    let directory = paths_in(&DIRECTORY_VARIABLES).into_iter().next();
    let file = files.pop().map(|file| ("GIT_SSL_CAINFO", file));
    Ok(file.into_iter().chain(directory.map(|path| ("GIT_SSL_CAPATH", path))).collect())
}
