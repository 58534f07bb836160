//! Downloads a file from the Hub over HTTP.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use pulsenn::AtomicFile;
use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::config::HubConfig;
use crate::report::create_progress_bar;
use crate::signal;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
const MAX_REDIRECTS: usize = 10;
/// The length of the prefix of a body that is searched for an HTML tag.
const SNIFF_BYTES: u64 = 512;

/// Downloads `resource`, a path below the endpoint. `path` is created only if that succeeds.
pub fn download_file(config: &HubConfig, resource: &str, path: &Path) -> Result<()> {
    let url = format!("{}/{}", config.endpoint, utf8_percent_encode(resource, ESCAPED));
    let result = send_request(config, &url).and_then(|response| save_body(response, path));
    result.with_context(|| format!("cannot download {url}"))
}

fn create_agent(config: &HubConfig) -> Agent {
    // The system's roots make it work behind a TLS-intercepting proxy. They are read as files or
    // through native APIs, because Android's platform verifier needs a JVM.
    let system_roots = rustls_native_certs::load_native_certs().certs;
    let root_certs = match system_roots.is_empty() {
        true => RootCerts::WebPki,
        false => system_roots.iter().map(|root| Certificate::from_der(root).to_owned()).into(),
    };
    #[expect(
        deprecated,
        reason = "`aws-lc-rs` adds post-quantum key exchange, but takes a minute to build"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls_config =
        TlsConfig::builder().root_certs(root_certs).unversioned_rustls_crypto_provider(provider);
    let timeout = Some(config.timeout);
    let agent_config = Agent::config_builder()
        .tls_config(tls_config.build())
        .max_redirects(0)
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_recv_response(timeout)
        .timeout_per_read(timeout)
        .timeout_per_write(timeout);
    agent_config.build().into()
}

/// Follows redirects itself, since ureq would send the token to another port of the same host.
fn send_request(config: &HubConfig, url: &str) -> Result<Response<Body>> {
    let agent = create_agent(config);
    let endpoint: Uri = url.parse()?;
    let mut uri = endpoint.clone();
    for _ in 0..=MAX_REDIRECTS {
        let mut request = agent.get(&uri);
        if let Some(token) = config.token.as_ref().filter(|_| is_same_origin(&endpoint, &uri)) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = match request.call() {
            Err(ureq::Error::StatusCode(status @ (401 | 403))) => {
                bail!("HTTP status {status}: the repository is missing, or needs a valid HF_TOKEN")
            }
            response => response?,
        };
        match response.headers().get("Location").filter(|_| response.status().is_redirection()) {
            Some(location) => uri = resolve_location(&uri, location.to_str()?).parse()?,
            None if response.status() == 200 => return Ok(response),
            None => bail!("expected HTTP status 200, got {}", response.status()),
        }
    }
    bail!("the server redirects more than {MAX_REDIRECTS} times")
}

/// Whether `uri` has the host and port of `endpoint`, and the same scheme or HTTPS.
fn is_same_origin(endpoint: &Uri, uri: &Uri) -> bool {
    uri.authority() == endpoint.authority()
        && (uri.scheme() == endpoint.scheme() || uri.scheme_str() == Some("https"))
}

/// Returns the absolute URL for the `Location` header of a response from `base`.
fn resolve_location(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let authority = base.authority().map_or("", |authority| authority.as_str());
    let directory = base.path().rsplit_once('/').map_or("", |(directory, _)| directory);
    match location.split_once('/') {
        Some(("", path)) if path.starts_with('/') => format!("{scheme}:{location}"),
        Some(("", _)) => format!("{scheme}://{authority}{location}"),
        Some((prefix, _)) if prefix.ends_with(':') => location.into(),
        _ => format!("{scheme}://{authority}{directory}/{location}"),
    }
}

fn save_body(response: Response<Body>, path: &Path) -> Result<()> {
    let body = response.into_body();
    let has_html_type = body.mime_type().is_some_and(|x| x.eq_ignore_ascii_case("text/html"));
    let progress = create_progress_bar(body.content_length(), "bytes")?;
    let mut reader = progress.wrap_read(body.into_reader());
    let mut prefix = Vec::new();
    reader.by_ref().take(SNIFF_BYTES).read_to_end(&mut prefix)?;
    let text = prefix.trim_ascii_start().to_ascii_lowercase();
    ensure!(
        !(has_html_type || text.starts_with(b"<!doctype html") || text.starts_with(b"<html")),
        "the response is an HTML page, such as the sign-in page of a proxy"
    );
    std::fs::create_dir_all(path.parent().context("it names no file")?)?;
    let mut file = AtomicFile::create(path)?;
    io::copy(&mut prefix.as_slice().chain(reader), file.file_mut())?;
    let _guard = signal::defer_exit();
    Ok(file.commit().map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolves_locations_and_compares_origins() {
        let base: Uri = "https://hub.test/a/b?c".parse().unwrap();
        let cases = [
            ("/x?y=/z", "https://hub.test/x?y=/z", true),
            ("x/y", "https://hub.test/a/x/y", true),
            ("https://HUB.test/x", "https://HUB.test/x", true),
            ("//cdn.test/x", "https://cdn.test/x", false),
            ("https://hub.test:8443/x", "https://hub.test:8443/x", false),
            ("http://hub.test/x", "http://hub.test/x", false),
        ];
        for (location, expected, is_trusted) in cases {
            assert_eq!(resolve_location(&base, location), expected);
            assert_eq!(is_same_origin(&base, &expected.parse().unwrap()), is_trusted, "{location}");
        }
    }
}
