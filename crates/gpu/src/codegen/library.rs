//! Links the functions of `library.wgsl` into a shader.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

/// The source text of each library function, by name.
static FUNCTIONS: LazyLock<FxHashMap<&str, &str>> = LazyLock::new(|| {
    let key_by_name =
        |text: &'static str| Some((text.split_once("\nfn ")?.1.split_once('(')?.0, text));
    include_str!("library.wgsl").split_inclusive("\n}").filter_map(key_by_name).collect()
});

/// Appends the library functions that `text` calls, transitively, and prepends its `enable`
/// directives.
pub(super) fn link_library(mut text: String) -> String {
    let (mut included, mut scanned_len) = (Vec::new(), 0);
    while scanned_len < text.len() {
        let first_new = included.len();
        for prefix in text[scanned_len..].split('(') {
            let name = prefix.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_').next();
            let function = name.and_then(|name| FUNCTIONS.get(name));
            included.extend(function.filter(|function| !included.contains(function)));
        }
        scanned_len = text.len();
        text.extend(included[first_new..].iter().copied().copied());
    }
    if text.contains("coop_mat") {
        text.insert_str(0, "enable f16;\nenable wgpu_cooperative_matrix;\n");
    }
    text
}
