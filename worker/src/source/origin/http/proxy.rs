//! The proxies that the environment names, for the HTTP client and for git.

use std::env;

use reqwest::{NoProxy, Proxy};

pub const VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];

/// The name in capitals comes first. An empty variable counts as unset, since Compose and CI
/// systems pass on all that they are told to, whether it has a value or not.
pub fn setting(name: &str) -> Option<String> {
    let set = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
    set(&name.to_uppercase()).or_else(|| set(name))
}

/// The first that fits a URL is used. An error does not quote the value, which may hold a login.
pub(super) fn all() -> Result<Vec<Proxy>, String> {
    let [http, https, all, none] = VARIABLES;
    let exceptions = setting(none).and_then(|list| NoProxy::from_string(&list));
    let proxies = [
        (http, setting(http).map(Proxy::http)),
        (https, setting(https).map(Proxy::https)),
        (all, setting(all).map(Proxy::all)),
    ];
    let named = proxies.into_iter().filter_map(|(name, proxy)| Some((name, proxy?)));
    named
        .map(|(name, proxy)| match proxy {
            Ok(proxy) => Ok(proxy.no_proxy(exceptions.clone())),
            Err(_) => Err(format!("{} is not a URL", name.to_uppercase())),
        })
        .collect()
}
