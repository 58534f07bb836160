//! The environment variables of Hugging Face's clients, with the same meanings and defaults.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[cfg_attr(not(feature = "hub"), expect(dead_code))]
pub struct HubConfig {
    /// The cache of Hugging Face's own clients. Its snapshots are only read.
    pub hub_cache: PathBuf,
    /// The directories that may hold this CLI's downloads. New ones go to the first.
    pub download_directories: Vec<PathBuf>,
    pub is_offline: bool,
    /// The base URL, without a trailing slash.
    pub endpoint: String,
    pub token: Option<String>,
    /// The limit on connecting, and on each wait for data.
    pub timeout: Duration,
}

/// Returns the variable `name`, unless it is unset or blank.
fn get_variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Returns the path in the variable `name`, with a leading `~` expanded.
fn get_path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(relative) => Some(env::home_dir()?.join(relative)),
        Err(_) => Some(path),
    }
}

impl HubConfig {
    pub fn from_env() -> Result<Self> {
        let user_cache = || env::home_dir().map(|home| home.join(".cache"));
        let hf_home = get_path_variable("HF_HOME").or_else(|| {
            Some(get_path_variable("XDG_CACHE_HOME").or_else(user_cache)?.join("huggingface"))
        });
        let explicit_cache = get_path_variable("HF_HUB_CACHE")
            .or_else(|| get_path_variable("HUGGINGFACE_HUB_CACHE"));
        let roots = explicit_cache.iter().chain(&hf_home);
        let download_directories = roots.map(|root| root.join("pulsenn")).collect();
        let hub_cache = explicit_cache.or_else(|| Some(hf_home.as_ref()?.join("hub")));

        let token = get_variable("HF_TOKEN").or_else(|| {
            let path =
                get_path_variable("HF_TOKEN_PATH").or_else(|| Some(hf_home?.join("token")))?;
            Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
        });
        let offline_value = get_variable("HF_HUB_OFFLINE").unwrap_or_default().to_uppercase();
        let endpoint = get_variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let timeout = match get_variable("HF_HUB_DOWNLOAD_TIMEOUT") {
            None => DEFAULT_TIMEOUT,
            Some(text) => {
                let seconds = text.parse::<u32>().ok().filter(|&seconds| seconds > 0);
                Duration::from_secs(u64::from(seconds.with_context(|| {
                    format!("HF_HUB_DOWNLOAD_TIMEOUT must be a positive integer, got {text:?}")
                })?))
            }
        };
        Ok(Self {
            hub_cache: hub_cache
                .context("there is no home directory for the cache: set HF_HOME")?,
            download_directories,
            is_offline: ["1", "ON", "YES", "TRUE"].contains(&offline_value.as_str()),
            endpoint: endpoint.trim_end_matches('/').into(),
            token,
            timeout,
        })
    }
}
