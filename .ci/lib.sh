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
        bindings/python/python/kvpack/vllm/_adapter/releases.py
}
