//! Resolves `hf:OWNER/REPO/FILE` to a local copy of a file on the Hugging Face Hub.
//!
//! The `hf-hub` crate is not used, because it depends on Tokio, reqwest and the Xet client.

mod config;
#[cfg(feature = "hub")]
mod download;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use self::config::HubConfig;

/// A model on the local file system, with its external weights beside it.
pub struct LocalModel {
    pub path: PathBuf,
    /// The files that this CLI has downloaded for the model, and can download again.
    evictable_files: Vec<PathBuf>,
}

impl LocalModel {
    /// Deletes the downloads of an invalid model, so that the next run does not reuse them.
    pub fn evict_downloads(&self) {
        self.evictable_files.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

/// Whether the relative path `name` stays below the directory that it is joined to, on any system.
fn is_safe_path(name: &str) -> bool {
    name.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':']))
}

/// Returns `model` itself if it is a path. For an `hf:` name, returns a cached copy or downloads one.
pub fn resolve_model(model: &Path) -> Result<LocalModel> {
    let Some(name) = model.to_str().and_then(|name| name.strip_prefix("hf:")) else {
        return Ok(LocalModel { path: model.into(), evictable_files: Vec::new() });
    };
    let Some((index, _)) = name.match_indices('/').nth(1).filter(|_| is_safe_path(name)) else {
        usage_error!("a model on the Hub is named hf:OWNER/REPO/FILE, got {model:?}");
    };
    let (repository, file) = (&name[..index], &name[index + 1..]);
    let config = HubConfig::from_env()?;
    if let Some(path) = find_snapshot(&config.hub_cache, repository, file) {
        return Ok(LocalModel { path, evictable_files: Vec::new() });
    }
    let directories = &config.download_directories;
    let directory = directories.iter().find(|directory| directory.join(name).is_file());
    let directory = directory.unwrap_or(&directories[0]).join(repository);
    let fetch_file = |file: &str| -> Result<PathBuf> {
        let path = directory.join(file);
        if !path.is_file() {
            ensure!(!config.is_offline, "{file:?} is not in the cache, and HF_HUB_OFFLINE is set");
            #[cfg(feature = "hub")]
            download::download_file(&config, &format!("{repository}/resolve/main/{file}"), &path)?;
            ensure!(path.is_file(), "{file:?} is not in the cache, and the `hub` feature is off");
        }
        Ok(path)
    };

    let path = fetch_file(file)?;
    let mut files = vec![path.clone()];
    let parent = file.rfind('/').map_or("", |index| &file[..=index]);
    // If the model cannot be parsed, loading it reports why.
    for data_file in pulsenn::external_files(&path).unwrap_or_default() {
        let data_file = data_file.trim_start_matches("./");
        if !is_safe_path(data_file) {
            bail!("the external weights {data_file:?} are outside the model's directory");
        }
        files.push(fetch_file(&format!("{parent}{data_file}"))?);
    }
    let can_download = cfg!(feature = "hub") && !config.is_offline;
    Ok(LocalModel { path, evictable_files: if can_download { files } else { Vec::new() } })
}

/// Returns the path of `file` in the cache of Hugging Face's own clients, if it is there with all
/// its external weights.
fn find_snapshot(hub_cache: &Path, repository: &str, file: &str) -> Option<PathBuf> {
    let directory = hub_cache.join(format!("models--{}", repository.replace('/', "--")));
    let commit = fs::read_to_string(directory.join("refs/main")).ok()?;
    let path = directory.join("snapshots").join(commit.trim()).join(file);
    let data_files = pulsenn::external_files(&path).ok()?;
    data_files.iter().all(|data_file| path.with_file_name(data_file).exists()).then_some(path)
}
