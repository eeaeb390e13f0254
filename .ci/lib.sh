# Sourced by the scripts in this folder.

# Installs the Debian packages that are missing.
apt_install() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# The first version of each release of vLLM that the plugin calls supported.
supported_vllm() {
    python3 -c 'import runpy, sys; print(*(f"{each}.0" for each in runpy.run_path(sys.argv[1])["TESTED"]))' \
        bindings/python/python/kvpack/vllm/compat.py
}

readonly other_targets=(aarch64-unknown-linux-gnu aarch64-apple-darwin x86_64-pc-windows-msvc)

# Puts a Rust on the PATH that can build for those. It is the oldest that the crate supports, so that is checked too.
use_rust_for_other_targets() {
    local oldest prefix libraries=("${other_targets[@]/#/rust-std-}")
    oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    prefix=$PWD/target/rust-$oldest
    [[ -d $prefix ]] || micromamba create -y -q -p "$prefix" -c conda-forge "rust=$oldest" "${libraries[@]/%/=$oldest}"
    export PATH=$prefix/bin:$PATH
}
