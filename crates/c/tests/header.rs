//! Checks that the committed header matches the sources. `PULSENN_UPDATE=1` rewrites it.

use std::path::Path;

#[test]
fn committed_header_matches_sources() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(directory.join("cbindgen.toml")).unwrap();
    let builder =
        cbindgen::Builder::new().with_config(config).with_src(directory.join("src/lib.rs"));
    let (mut generated, path) = (Vec::new(), directory.join("include/pulsenn.h"));
    builder.generate().unwrap().write(&mut generated);
    if std::env::var_os("PULSENN_UPDATE").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    let (committed, generated) =
        (std::fs::read_to_string(path).unwrap(), String::from_utf8(generated).unwrap());
    assert!(committed.lines().eq(generated.lines()), "run the test with PULSENN_UPDATE=1");
}
