//! Nothing lower knows anything higher.

use std::fs;
use std::path::Path;

use crate::{Tests, named};

pub const TESTS: Tests<fn()> = named![each_module_uses_only_those_declared_before_it];

fn each_module_uses_only_those_declared_before_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../src");
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let modules =
        Vec::from_iter(root.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')));
    let mut imports = 0;
    for (index, module) in modules.iter().enumerate().filter(|&(_, &module)| module != "error") {
        let code = code(&source.join(module)) + &code(&source.join(format!("{module}.rs")));
        for name in imported(&code, "crate::") {
            let allowed = modules[..=index].contains(&name) || ["error", "Error", "Result"].contains(&name);
            assert!(allowed, "{module} uses crate::{name}");
            imports += 1;
        }
    }
    assert!(imports > 50, "only {imports} imports were found");
}

/// The first name of each path that starts with `root`.
fn imported<'a>(code: &'a str, root: &'a str) -> impl Iterator<Item = &'a str> {
    code.split(root).skip(1).flat_map(|path| {
        let names = match path.strip_prefix('{') {
            Some(list) => list.split('}').next(),
            None => path.split(|c: char| !c.is_alphanumeric() && c != '_').next(),
        };
        names.unwrap().split(',').map(str::trim)
    })
}

/// A file or all those in a folder, without comments and unit tests.
fn code(path: &Path) -> String {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap_or_default();
    let lines = text.lines().take_while(|&line| line != "#[cfg(test)]");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect()
}
